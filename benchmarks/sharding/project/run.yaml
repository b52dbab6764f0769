model: models.py:Transformer
data: {train: models.py:data, shuffle: false}
optimizer: models.py:optimizer
scheduler: {factory: models.py:clock, interval: step}
training: {threads: 1, device: cpu, clip_norm: 1}
