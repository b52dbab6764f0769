# Parameter averaging: each worker takes ten steps alone, and then their changes are averaged.
#   dlctl train examples/digits/averaging.yaml
#   dlctl train examples/digits/averaging.yaml --hosts gpu1,gpu2

cluster:
  jobs:
    worker: [localhost*2]

model: digits.py:build
data:
  train: digits.py:train_set
  eval: digits.py:test_set

optimizer:
  factory: torch.optim:AdamW
  args: {lr: 5e-3}

strategy:
  kind: parameter-averaging
  averaging_frequency: 10
  compression: bf16

training:
  batch_size: 16
  epochs: 10

stats: true                     # report.html then shows single steps, and trace.json is written

environment:
  requirements: [scikit-learn]
