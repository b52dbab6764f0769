"""The settings of a pretrained run have defaults that suit it, and none is ignored."""

import importlib.metadata

import pytest

from dlctl.errors import SpecError
from dlctl.hf import packages
from dlctl.spec.load.run_file import load_run_file
from dlctl.spec.run.config import RunConfig

THREE_LINES = "model: {pretrained: owner/model}\nlora: {rank: 8}\ndata: {train: chats.jsonl}\n"


@pytest.fixture
def load(tmp_path):
    (tmp_path / "run.yaml").write_text(THREE_LINES)
    (tmp_path / "chats.jsonl").touch()
    return lambda *overrides: load_run_file(tmp_path / "run.yaml", overrides=overrides).config


@pytest.mark.parametrize(
    ("overrides", "rate", "epochs"),
    [
        ([], 1e-3, 3),
        (["lora=null"], 5e-5, 3),
        (["lora=null", "optimizer.args.weight_decay=0", "training.epochs=1"], 5e-5, 1),
        (["optimizer.args.lr=0.5", "training.steps=9"], 0.5, 1),
    ],
)
def test_defaults(load, overrides, rate, epochs):
    config = load(*overrides)
    assert (config.optimizer.args["lr"], config.training.epochs) == (rate, epochs)
    assert config.training.batch_size == 8
    assert RunConfig.from_yaml(config.to_yaml()).to_data() == config.to_data()


def test_as_people_write_them(load):
    config = load(
        "model={pretrained: 'https://huggingface.co/owner/model', dtype: BF16}",
        "lora.targets=q_proj, v_proj",
        "data.train=['*.jsonl', chats.jsonl]",
    )
    assert (config.model.pretrained, config.model.dtype) == ("owner/model", "bfloat16")
    assert (config.lora.targets, config.data.train.paths) == (
        ["q_proj", "v_proj"],
        ["*.jsonl", "chats.jsonl"],
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model=owner/model"], "write {pretrained: owner/model}"),
        (["model={pretraind: a/b}"], "did you mean pretrained"),
        (["model.factory=a.py:b"], "does not go with pretrained"),
        (["model=torch.nn:Identity"], "lora: needs a pretrained model"),
        (["model=torch.nn:Identity", "lora=null"], "need a pretrained model's tokenizer"),
        (["lora.r=4"], "did you mean rank"),
        (["model.labels=[a, b]"], "no effect on a language model"),
        (["model.task=sequence-classification", "data.pack=true"], "no effect on a classifier"),
        (["data.train=a.b:c", "data.max_length=9"], "only on text files"),
        (["data.train=chat.jsonl"], "did you mean chats.jsonl"),
        (["data.train=chats.xlsx"], "not a kind of file"),
        (["data.columns={review: text}"], "dlctl's name comes first"),
        (["model.chat_template=t.jinja"], "has no file t.jinja"),
        (["loss=torch.nn:MSELoss"], "computes its own"),
    ],
)
def test_refused(load, overrides, message):
    with pytest.raises(SpecError, match=message):
        load(*overrides)


@pytest.mark.parametrize(
    ("line", "found"), [("no-such-package", "not have it"), ("pytest>=999", "has 9")]
)
def test_a_missing_extra_has_its_remedy(line, found):
    with pytest.raises(SpecError, match=rf"(?s){found}.*pip install 'dlctl\[hf\]'"):
        packages.check_installed([line])


def test_hosts_get_the_packages_of_the_extra():
    lines = [each.partition(";") for each in importlib.metadata.requires("dlctl")]
    extra = {name.strip() for name, _, marker in lines if "'hf'" in marker}
    assert extra == {packages.TRANSFORMERS, packages.PEFT, packages.DATASETS, *packages.SERVING}
