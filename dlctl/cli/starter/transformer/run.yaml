# A character-level transformer that learns to write like Python's language reference.
# Paths are relative to this file, and this folder is what is shipped to the hosts.

model:
  factory: model.py:CharTransformer
  args: {width: 96, layers: 2, heads: 4}

data:
  train: {factory: data.py:train_set, args: {path: text.txt}}
  eval: {factory: data.py:eval_set, args: {path: text.txt}}

optimizer:
  factory: torch.optim:AdamW
  args: {lr: 6e-3}
scheduler:
  factory: torch.optim.lr_scheduler:OneCycleLR   # dlctl gives it total_steps
  args: {max_lr: 6e-3}
  interval: step

training:
  batch_size: 32   # for each worker
  epochs: 2
  clip_norm: 1.0

hooks: [sample.py:WriteSample]

# With no cluster, one worker trains on this machine. To use any hosts that `ssh` reaches:
# cluster:
#   jobs:
#     worker: [gpu1, gpu2]

# To trade time for memory, recompute layers in the backward pass (activation checkpointing):
# cache:
#   layers: {"blocks.*": none}
