"""The code that runs inside a training task. `Trainer.train_step` in trainer.py is one step."""
