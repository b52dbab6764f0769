"""This module saves tiny transformers models with random weights, and data for them."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
WORDS = "red green blue small large round flat stone river cloud".split()  # noqa: SIM905
LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
    "initializer_range": 0.2,
}


def tokenizer(template=CHATML, starts_with_bos=False):
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=340,
        special_tokens=["<|bos|>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    inner.train_from_iterator([" ".join(["", *WORDS]), "user", "assistant"], trainer)
    if starts_with_bos:
        inner.post_processor = processors.TemplateProcessing(
            single="<|bos|> $A", special_tokens=[("<|bos|>", 0)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<|bos|>", eos_token="<|end|>", chat_template=template
    )


def save(folder, kind="llama", dtype=torch.float32, words=None, **config):
    """Save a model of this kind with a tokenizer, and return the folder."""
    words = words or tokenizer(starts_with_bos=kind == "bert")
    sizes = {
        "llama": LLAMA,
        "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128},
        "mamba": {"hidden_size": 16, "num_hidden_layers": 1, "initializer_range": 0.5},
        "bert": {
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "max_position_embeddings": 64,
            "pad_token_id": 2,
            "hidden_dropout_prob": 0,
            "attention_probs_dropout_prob": 0,
            "initializer_range": 0.2,
        },
    }[kind]
    config = {"vocab_size": len(words), "bos_token_id": 0, "eos_token_id": 2} | sizes | config
    auto = (
        transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    )
    torch.manual_seed(1)
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **config))
    model.to(dtype).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def chats(count=16):
    """Return chats whose questions and answers differ in length."""
    return [
        chat(" ".join(WORDS[n % 7 :][: 1 + n % 4]), " ".join(WORDS[n % 5 :][: 1 + n * 3 % 5]))
        for n in range(count)
    ]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_chats(path, conversations):
    return write_jsonl(path, [{"messages": each} for each in conversations])


def labelled_texts(count=24):
    """Return texts whose label is their first word."""
    return [
        (" ".join([WORDS[n % 3], *WORDS[3 + n % 7 :][: n % 4]]), WORDS[n % 3]) for n in range(count)
    ]


def write_csv(path, pairs):
    path.write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in pairs))
    return path


def plain_batch(words, conversations):
    """Tokenize and pad one-turn chats the usual way, with labels for the answers alone."""
    whole = [words.apply_chat_template(each)["input_ids"] for each in conversations]
    width = max(map(len, whole))
    labels = torch.full((len(whole), width), -100)
    for row, (ids, each) in enumerate(zip(whole, conversations, strict=True)):
        prompt = words.apply_chat_template(each[:1], add_generation_prompt=True)["input_ids"]
        labels[row, len(prompt) : len(ids)] = torch.tensor(ids[len(prompt) :])
    return {
        "input_ids": torch.tensor([ids + [0] * (width - len(ids)) for ids in whole]),
        "attention_mask": torch.tensor([[1] * len(i) + [0] * (width - len(i)) for i in whole]),
        "labels": labels,
    }
