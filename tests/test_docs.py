"""Runs or checks the manual's examples, and checks that its links are not broken."""

import functools
import json
import os
import re
import shlex
import subprocess
import sys

import pytest
import torch
import typer

import dlctl
from dlctl.cli.app import app
from dlctl.spec.cluster.config import ClusterConfig
from dlctl.spec.parse.yaml_io import load_yaml
from dlctl.spec.run.config import RunConfig
from tests.support import ROOT
from tests.support.project import nets, sets
from tests.support.sshd import free_port

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, text in enumerate(re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text()))
    ]


def block_with(words, language="python"):
    [text] = [each.values[0] for each in blocks(language) if words in each.values[0]]
    return text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text()


def assert_parses(line):
    words, command = shlex.split(line, comments=True)[1:], typer.main.get_command(app)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    command.make_context("dlctl", words[: words.index("--")] if "--" in words else words)


@pytest.mark.parametrize("text", blocks("sh"))
def test_commands(text):
    for line in text.splitlines():
        if line.startswith("make "):
            rules = "".join(each.read_text() for each in [ROOT / "Makefile", *ROOT.glob("*.mk")])
            assert f"\n{line.split()[1]}:" in rules
        else:
            assert_parses(line)


@pytest.mark.parametrize("text", blocks("yaml"))
def test_specs(text):
    data = load_yaml(text)
    if "on" in data:
        script = data["jobs"]["train"]["steps"][2]["run"].replace("\\\n", "")
        assert_parses(script[script.index("dlctl train") :])
    elif data.keys() & {"jobs", "slurm"}:
        ClusterConfig.model_validate(data)
    else:
        RunConfig.model_validate({"model": "a.py:b", "data": {"eval": "a.py:c"}} | data)


def test_every_setting_is_in_the_manual():
    manual = " ".join(page.read_text() for page in PAGES)
    schema = RunConfig.model_json_schema()
    names = {
        name for each in (schema, *schema["$defs"].values()) for name in each.get("properties", ())
    }
    assert {name for name in names if not re.search(rf"[`.\s{{]{name}[`:.,}}]", manual)} == set()


def test_every_flag_is_in_the_manual():
    manual = " ".join(page.read_text() for page in PAGES)
    commands = [typer.main.get_command(app)]
    for command in commands:
        commands += getattr(command, "commands", {}).values()
    options = [each for command in commands[1:] for each in command.params]
    spellings = [each.opts for each in options if each.param_type_name == "option"]
    assert [s for s in spellings if not any(re.search(rf"[`\s\[]{n}\b", manual) for n in s)] == []


def test_the_training_examples(project, monkeypatch, lab):
    monkeypatch.chdir(project)
    monkeypatch.setenv("HOME", str(lab.home))
    (project / "manual.py").write_text(block_with("class StopWhenGood"))
    text = (project / "run.yaml").read_text().replace("data:", "data:\n  eval: sets.py:points")
    (project / "run.yaml").write_text(f"{text}hooks: [manual.py:StopWhenGood]")
    names = {"dlctl": dlctl, "build": nets.mlp}
    exec(block_with("print(result.metrics").replace("gpu", "h"), names)
    metrics = names["result"].metrics
    assert metrics["error_rate"] == pytest.approx(1 - metrics["eval_accuracy"])
    exec(block_with("load_file(").replace("runs/NAME", str(names["result"].run_dir)), names)
    inputs, labels = sets.points().tensors
    accuracy = (names["model"](inputs).argmax(1) == labels).float().mean()
    assert accuracy.item() == pytest.approx(metrics["eval_accuracy"])
    exec(block_with("dlctl.memory_report("), names)
    assert names["report"].fits


def test_optuna_drives_training(project, monkeypatch, lab):
    monkeypatch.chdir(project)
    monkeypatch.setenv("HOME", str(lab.home))
    names = {"dlctl": dlctl}
    exec(block_with("import optuna").replace("gpu1", "h1").replace("=20", "=2"), names)
    best, other = dlctl.runs(tags="optuna", sort="loss")
    assert names["study"].best_trial.user_attrs["run"] == str(best.run_dir)
    rates = dlctl.compare(best.run_dir, other.run_dir).settings["optimizer.args.lr"]
    assert rates[0] == names["study"].best_params["lr"]


def test_the_first_example_of_your_own_model(tmp_path):
    (tmp_path / "points.py").write_text(block_with("def train_set("))
    (tmp_path / "run.yaml").write_text(block_with("points.py:build", "yaml"))
    result = dlctl.train(tmp_path / "run.yaml", run_dir=tmp_path / "out", memory_check=False)
    assert (result.status, result.examples) == ("succeeded", 1000)


def test_the_examples_that_need_no_run():
    names = {"dlctl": dlctl, "torch": torch, "nn": torch.nn, "partial": functools.partial}
    exec(block_with("def step("), names)
    result = names["step"](lambda image: (image + 2, 1), {"image": torch.zeros(3)})
    assert result == {"loss": 5, "error": 4, "weight": 3}

    names["model"] = torch.nn.ModuleDict({"blocks": nets.mlp()})
    exec(block_with("set_cache_mode("), names)
    assert set(names["model"].state_dict()) == {f"blocks.{key}" for key in nets.mlp().state_dict()}

    exec(block_with("ParallelInference("), names)
    assert (names["scores"].shape, names["inference"].version) == ((3, 2), 2)


def test_the_examples_for_each_task_of_a_cluster():
    worker, ps = (f"127.0.0.1:{free_port()}" for _ in range(2))
    start = "import dlctl, torch; from torch import nn; from functools import partial\n"
    start += "tensor, model = torch.ones(1), nn.Linear(1, 1, bias=False)\n"
    start += "nn.init.zeros_(model.weight); batches = [(tensor[None], tensor[None])]\n"
    summing = block_with("process_group()").replace("gpu1:2222", worker).replace("gpu2:2222", ps)
    processes = []
    for number, job in enumerate(["worker", "ps"]):
        place = {"cluster": {"worker": [worker], "ps": [ps]}, "task": {"type": job, "index": 0}}
        code = start + block_with("ParameterServerTrainer(")
        code += summing.replace('"worker", 0', f'"worker", {number}')
        code += "print(int(tensor), round(trainer.model.weight.item(), 3), flush=True)"
        options = {"env": os.environ | {"TF_CONFIG": json.dumps(place)}, "stdout": subprocess.PIPE}
        processes.append(subprocess.Popen([sys.executable, "-c", code], **options))
    assert [each.communicate(timeout=100)[0] for each in processes] == [b"2 0.2\n"] * 2
