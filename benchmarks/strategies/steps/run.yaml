model: models.py:build
data: {train: models.py:data, shuffle: false}
optimizer: {factory: torch.optim:Adam, args: {lr: 1e-3}}
scheduler: {factory: models.py:clock, interval: step}
training: {batch_size: 64, threads: 1, device: cpu}
