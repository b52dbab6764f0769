"""The right tokens are trained, and padding, trimming and packing leave the loss as it is."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from dlctl.data.datasets import build_data_source
from dlctl.errors import SpecError
from dlctl.hf.collate import PaddingCollator
from dlctl.hf.dataset import TextDataset
from dlctl.hf.half_on_cpu import _WidenedLinear
from dlctl.hf.inspection import inspect_run
from dlctl.hf.packing import check_keeps_examples_apart, pack_lengths
from dlctl.hf.predict import TextClassifier
from dlctl.model.engine import build_model
from tests.support import tiny_models
from tests.support.tiny_models import CHATML, chat, chats, plain_batch, write_chats, write_jsonl

TURNS = [{"role": "system", "content": "red"}, *chat("blue", "blue"), *chat("flat", "red stone")]
# Each template marks its own answers, which transformers reads and dlctl does not.
TEMPLATES = {
    "ChatML": "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|end|>{{ '\n' }}{% endgeneration %}"
    "{% else %}{{ m.content }}<|end|>{{ '\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{{ '\n' }}{% endif %}",
    "no prompt for the answer": "<|bos|>{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% generation %} {{ m.content }}<|end|>{% endgeneration %}"
    "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}",
    "reasons in the last turn": "{% for m in messages %}<|start|>{{ m.role }}:"
    "{% if m.role == 'assistant' %}{% generation %}{% if loop.last %}(thought){% endif %}"
    "{{ m.content }}<|end|>{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant:{% endif %}",
    "closes the whole chat": "{% for m in messages %}<|start|>{{ m.role }}:"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>"
    "{% if loop.last %}<|bos|>{% endif %}{% endgeneration %}"
    "{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant:{% endif %}",
}


def trained_text(words, item):
    return words.decode(item["labels"][item["labels"] != -100])


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_assistants_tokens_are_trained(config_for, llama, name):
    words = tiny_models.tokenizer(TEMPLATES[name])
    marked = words.apply_chat_template(TURNS, return_assistant_tokens_mask=True)
    Path("t.jinja").write_text(re.sub("{% (end)?generation %}", "", TEMPLATES[name]))
    write_chats(Path("a.jsonl"), [TURNS])
    item = TextDataset(config_for(llama, "a.jsonl", chat_template="t.jinja"), "train")[0]
    assert item["input_ids"].tolist() == marked["input_ids"]
    assert (item["labels"] != -100).int().tolist() == marked["assistant_masks"]


@pytest.mark.parametrize(
    ("row", "whole", "trained"),
    [
        ({"text": "red stone"}, "<|bos|>red stone<|end|>", "red stone<|end|>"),
        ({"text": "<|bos|>red<|end|>"}, "<|bos|>red<|end|>", "red<|end|>"),
        ({"prompt": "red", "completion": " stone"}, "<|bos|>red stone<|end|>", " stone<|end|>"),
        ({"prompt": "red ", "completion": "stone"}, "<|bos|>red stone<|end|>", " stone<|end|>"),
        (
            {"messages": [TURNS[1], TURNS[2] | {"weight": 0}, *TURNS[3:]]},
            None,
            "red stone<|end|>\n",
        ),
    ],
)
def test_other_kinds_of_row(config_for, tmp_path, row, whole, trained):
    words = tiny_models.tokenizer(starts_with_bos=True)
    write_jsonl(Path("a.jsonl"), [row])
    config = config_for(tiny_models.save(tmp_path / "model", words=words), "a.jsonl")
    item = TextDataset(config, "train")[0]
    assert trained_text(words, item) == trained
    assert words.decode(item["input_ids"]) == (
        whole or words.apply_chat_template(row["messages"], tokenize=False)
    )


def test_the_preview_marks_trained_tokens_and_counts_cut_examples(config_for, llama):
    write_chats(Path("a.jsonl"), [chat("red", "blue"), chat("red", "blue " * 40)])
    config = config_for(llama, "a.jsonl", data={"max_length": 30})
    preview = inspect_run({"config": config.to_yaml()})["preview"]
    prompt = "<|start|>user\nred<|end|>\n<|start|>assistant\n"
    assert preview["pieces"] == [(prompt, False), ("blue<|end|>\n", True)]
    assert (preview["splits"]["train"]["examples"], preview["splits"]["train"]["cut"]) == (2, 1)
    assert len(TextDataset(config, "train")[1]["input_ids"]) == 30


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template, and a.jsonl:1 is a chat"),
        ("{{ raise_exception('no system turns') }}" + CHATML, "a.jsonl:1: .* no system turns"),
    ],
)
def test_a_template_that_cannot_format_the_chat(config_for, tmp_path, template, message):
    model = tiny_models.save(tmp_path / "model", words=tiny_models.tokenizer(template))
    write_chats(Path("a.jsonl"), [TURNS])
    with pytest.raises(SpecError, match=message):
        TextDataset(config_for(model, "a.jsonl"), "train")


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("data", [{}, {"pack": True, "max_length": 64}], ids=["padded", "packed"])
def test_a_batch_has_the_loss_and_gradient_of_the_plain_one(config_for, tmp_path, kind, data):
    folder = tiny_models.save(tmp_path / "model", kind)
    write_chats(Path("a.jsonl"), chats(9))
    config = config_for(folder, "a.jsonl", data=data)
    source, model = build_data_source(config, "train"), build_model(config).eval()
    assert len(source.dataset) < 6 if data else len(source.dataset) == 9
    loss = model(**source.batch(range(len(source.dataset)), seed=0)).loss
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = plain(**plain_batch(tiny_models.tokenizer(), chats(9))).loss
    torch.testing.assert_close(loss, expected)
    gradients = [
        torch.autograd.grad(v, [*m.parameters()]) for v, m in [(loss, model), (expected, plain)]
    ]
    torch.testing.assert_close(*gradients)
    check_keeps_examples_apart(model, torch.device("cpu"))


def test_a_recurrent_model_cannot_be_packed(config_for, tmp_path):
    write_chats(Path("a.jsonl"), chats(2))
    model = build_model(config_for(tiny_models.save(tmp_path / "model", "mamba"), "a.jsonl"))
    with pytest.raises(SpecError, match="attend to one another"):
        check_keeps_examples_apart(model.eval(), torch.device("cpu"))


@given(st.lists(st.integers(1, 20), min_size=1, max_size=60))
def test_packs_hold_every_example_once_and_no_two_could_be_joined(lengths):
    packs = pack_lengths(lengths, 20)
    sizes = sorted(sum(lengths[index] for index in pack) for pack in packs)
    assert sorted(index for pack in packs for index in pack) == list(range(len(lengths)))
    assert sizes[-1] <= 20 and (len(sizes) == 1 or sum(sizes[:2]) > 20)


@pytest.mark.parametrize("shape", [(2, 3, 8), (8,)])
def test_a_widened_layer_computes_what_torch_does(shape):
    torch.manual_seed(0)
    values = [torch.randn(*s).bfloat16().requires_grad_() for s in [shape, (5, 8), (5,)]]
    results = []
    for linear in (_WidenedLinear.apply, torch.nn.functional.linear):
        outputs = linear(*values)
        results.append([outputs, *torch.autograd.grad(outputs.square().sum(), values)])
    torch.testing.assert_close(*results, rtol=0.02, atol=0.05)


def test_a_classifier_whose_data_comes_from_a_factory(config_for, bert):
    config = config_for(bert, "data.py:tokens", task="sequence-classification")
    with pytest.raises(SpecError, match=r"model\.labels: the model has 2 labels, and .* is 2"):
        PaddingCollator(config)([{"input_ids": [5], "label": 2}])
    classify = TextClassifier(config, torch.device("cpu"))
    assert classify(build_model(config), ["red " * 100])["scores"].shape == (1, 2)


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_lora_dropout_makes_a_training_pass_random(config_for, llama, dropout):
    model = build_model(config_for(llama, "data.py:tokens", lora={"dropout": dropout}))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # These begin as zeros, which would hide the adapters.
            torch.nn.init.normal_(parameter)
    first, second = (model(input_ids=torch.arange(3, 9)[None]).logits for _ in range(2))
    assert torch.equal(first, second) == (dropout == 0)
