"""This is a typical script for Hugging Face's Trainer. It resumes from its last checkpoint."""

import argparse
import os
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--width", type=int, default=32)
parser.add_argument("--pause", type=float, default=0)
parser.add_argument("--gpu", action="store_true")
options = parser.parse_args()


class Pause(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        print("at step", state.global_step)
        time.sleep(options.pause * (os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"))


torch.manual_seed(0)
width = options.width
config = LlamaConfig(
    vocab_size=4 * width,
    hidden_size=width,
    intermediate_size=2 * width,
    num_hidden_layers=2,
    num_attention_heads=4,
)
rows = torch.randint(4 * width, (64, width // 2))
arguments = TrainingArguments(
    "saved",
    per_device_train_batch_size=4,
    max_steps=options.steps,
    save_steps=10,
    save_total_limit=2,
    logging_steps=2,
    report_to="tensorboard",
    disable_tqdm=True,
    use_cpu=not options.gpu,
    bf16=options.gpu,
    ddp_find_unused_parameters=False,
)
examples = [{"input_ids": row, "labels": row} for row in rows]
trainer = Trainer(LlamaForCausalLM(config), arguments, train_dataset=examples, callbacks=[Pause()])
last = get_last_checkpoint("saved") if os.path.isdir("saved") else None
print("resuming from", last)
trainer.train(resume_from_checkpoint=last)
trainer.save_model("saved/final")
