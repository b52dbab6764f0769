# An asynchronous parameter server: a ps task applies each worker's gradient as it arrives, and an
# evaluator evaluates the model while the workers continue to train.
#   dlctl train examples/digits/parameter-server.yaml

cluster:
  jobs:
    worker: [localhost*2]
    ps: [localhost]
    evaluator: [localhost]

model: digits.py:build
data:
  train: digits.py:train_set
  eval: digits.py:test_set

optimizer:
  factory: torch.optim:AdamW
  args: {lr: 5e-3}
scheduler:
  factory: torch.optim.lr_scheduler:OneCycleLR
  args: {max_lr: 5e-3}
  interval: step

strategy:
  kind: parameter-server
  mode: async
  max_staleness: 4

training:
  batch_size: 16
  epochs: 8

environment:
  requirements: [scikit-learn]
