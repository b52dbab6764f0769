# scikit-learn's 1,797 handwritten digits (E. Alpaydin and C. Kaynak, UCI), on two local workers.
#   dlctl train examples/digits/run.yaml

cluster:
  jobs:
    worker: [localhost*2]

model: digits.py:build
data:
  train: digits.py:train_set
  eval: digits.py:test_set

optimizer:
  factory: torch.optim:AdamW
  args: {lr: 1e-2}
scheduler:
  factory: torch.optim.lr_scheduler:OneCycleLR
  args: {max_lr: 1e-2}
  interval: step

training:
  batch_size: 16
  epochs: 8

environment:
  requirements: [scikit-learn]
