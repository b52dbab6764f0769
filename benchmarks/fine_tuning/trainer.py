"""The peer: a LoRA fine-tune with transformers' Trainer and peft. It prints each step as JSON."""

import json
import sys
import tempfile
import time

import peft
import torch
import transformers

name, data, batch_size, epochs = sys.argv[1], sys.argv[2], *map(int, sys.argv[3:])
tokenizer = transformers.AutoTokenizer.from_pretrained(name)


def tokenized(messages):
    ids = tokenizer.apply_chat_template(messages)["input_ids"]
    labels = [-100] * len(ids)
    for index in (n for n, each in enumerate(messages) if each["role"] == "assistant"):
        prompt = tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True)
        start = len(prompt["input_ids"])
        end = len(tokenizer.apply_chat_template(messages[: index + 1])["input_ids"])
        labels[start:end] = ids[start:end]
    return {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels}


class PrintsSteps(transformers.TrainerCallback):
    def on_log(self, args, state, control, logs, **others):
        if "loss" in logs:
            print(
                json.dumps({"step": state.global_step, "loss": logs["loss"], "time": time.time()})
            )


with open(data) as lines:
    examples = [tokenized(json.loads(line)["messages"]) for line in lines]
torch.manual_seed(0)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
arguments = transformers.TrainingArguments(
    tempfile.mkdtemp(dir="."),
    per_device_train_batch_size=batch_size,
    num_train_epochs=epochs,
    learning_rate=1e-3,
    lr_scheduler_type="constant",
    weight_decay=0.01,
    max_grad_norm=0,
    train_sampling_strategy="sequential",
    logging_steps=1,
    save_strategy="no",
    disable_tqdm=True,
    use_cpu=True,
    seed=0,
)
trainer = transformers.Trainer(
    peft.get_peft_model(model, lora),
    arguments,
    transformers.DataCollatorForSeq2Seq(tokenizer),
    train_dataset=examples,
    callbacks=[PrintsSteps],
)
trainer.remove_callback(transformers.PrinterCallback)
trainer.train()
