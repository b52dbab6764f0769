"""A factory that returns a peft model, as users write them."""

import torch


def build(folder):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder)
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))


def tokens():
    rows = torch.arange(8 * 6).view(8, 6)
    return [{"input_ids": row, "labels": row} for row in rows]
