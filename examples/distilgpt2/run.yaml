# Fine-tunes DistilGPT2 (Hugging Face, Apache 2.0) on the language reference that comes with Python.
# dlctl installs transformers on a host that lacks it. Each host downloads the model (350 MB) once.
#   dlctl memory-report examples/distilgpt2/run.yaml
#   dlctl train examples/distilgpt2/run.yaml

model:
  factory: transformers:AutoModelForCausalLM.from_pretrained
  # The key-value cache speeds up generation, and training has no use for it.
  args: {pretrained_model_name_or_path: distilbert/distilgpt2, use_cache: false}

data:
  train: text.py:train_set
  eval: text.py:test_set

optimizer:
  factory: torch.optim:AdamW
  args: {lr: 1e-4}

cache:
  layers:
    "transformer.h.*": none     # activation checkpointing: recompute each block in the backward pass
    "transformer.h.5": device   # except the last block, whose activations are needed at once

training:
  batch_size: 4
  steps: 20
  clip_norm: 1
  eval_every: 10
  eval_steps: 4

environment:
  requirements: [transformers]
