model: text.py:LanguageModel
data:
  train: {factory: text.py:rows, args: {held_out: false}}
  eval: {factory: text.py:rows, args: {held_out: true}}
loss: text.py:loss
optimizer: {factory: torch.optim:Adam, args: {lr: 3e-3}}
scheduler: {kind: linear, warmup: 50}
training: {batch_size: 8, threads: 1, device: cpu}
