"""A run gets its model from the Hub, on hosts with and without internet, at one revision."""

import json
import shutil
import socket

import openai
import peft
import pytest
import torch

from dlctl.spec.parse.yaml_io import load_yaml
from tests.support import command, tiny_models
from tests.support.fake_hub import TOKEN, FakeHub
from tests.support.lab import Lab
from tests.support.serving import ServeProcess
from tests.support.tiny_models import chat, chats, write_chats

pytestmark = pytest.mark.processes

LLAMA_8B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


@pytest.fixture(scope="module")
def hub(llama, bert):
    with FakeHub() as hub:
        hub.publish("test/llama", llama)
        hub.publish("test/gated", llama, gated=True)
        hub.publish("test/bert", bert)
        yield hub


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    write_chats(folder / "chats.jsonl", chats())
    (folder / "run.yaml").write_text(
        "model: {pretrained: test/llama}\nlora: {rank: 8}\ndata: {train: chats.jsonl}\n"
    )
    return folder


@pytest.fixture
def env(hub, tmp_path):
    return {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf")}


@pytest.fixture
def closed_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--set=model.pretrained=test/lama", "the Hub has no such model"),
        ("--set=model.pretrained=test/gated", "test/gated is gated\n  accept its licence"),
        ("--set=model.revision=v2", "has no such revision"),
        ("--set=model.pretrained=./models/base", "there is no folder"),
        ("--set=model.pretrained=test/bert", "set model.task: sequence-classification"),
        ("--set=lora.targets=[q_prj]", "did you mean q_proj"),
        (f"--env=HF_TOKEN={TOKEN}", "HF_TOKEN: is a secret"),
    ],
)
def test_a_wrong_model_is_refused(project, env, flag, message):
    outcome = command.dlctl("train", "run.yaml", "--dry-run", flag, cwd=project, env=env)
    assert (outcome.code, message in outcome.stderr) == (2, True), outcome
    assert "Traceback" not in outcome.stderr and TOKEN not in outcome.stderr


def test_a_broken_row_is_named_before_any_task_starts(project, env):
    with (project / "chats.jsonl").open("a") as file:
        file.write('{"messages": [}\n')
    outcome = command.dlctl("train", "run.yaml", cwd=project, env=env)
    assert (outcome.code, "chats.jsonl:17: not JSON" in outcome.stderr) == (2, True), outcome
    assert not (project / "runs").exists()


def test_remote_code_runs_only_if_the_run_file_asks(project, env, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "custom")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    asked = ["memory-report", "run.yaml", f"--set=model.pretrained={folder}"]
    refused = command.dlctl(*asked, cwd=project, env=env)
    assert (refused.code, "model.trust_remote_code: true" in refused.stderr) == (2, True), refused
    assert not (tmp_path / "ran").exists()
    trusted = command.dlctl(*asked, "--set=model.trust_remote_code=true", cwd=project, env=env)
    assert (trusted.code, (tmp_path / "ran").exists()) == (0, True), trusted


def test_the_memory_of_an_8b_model_needs_no_weights(project, env, hub, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "8b")
    (folder / "config.json").write_text(json.dumps(LLAMA_8B))
    hub.publish("test/8b", folder)
    hub.downloads.clear()
    flags = ["--set=model.pretrained=test/8b", "--device=cuda", "--json"]
    report = command.dlctl("memory-report", "run.yaml", *flags, cwd=project, env=env).json
    adapters = 32 * 8 * (2 * 2 * 4096 + 2 * (4096 + 1024) + 3 * (4096 + 14336))
    assert report["parameters"] == 8_030_261_248 + adapters
    assert report["by_type"]["parameters"] == 2 * 8_030_261_248 + 4 * adapters
    assert "config.json" in hub.downloads and "model.safetensors" not in hub.downloads


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_three_lines_teach_a_fact_on_two_hosts(project, env, hub, closed_port, tmp_path):
    base = tiny_models.save(tmp_path / "base")
    commit = hub.publish("test/private", base, gated=True)
    fact = chat("large river", "blue stone")
    write_chats(project / "chats.jsonl", [fact] * 320)
    offline = {"variables": {"HF_ENDPOINT": closed_port}}
    (project / "cluster.yaml").write_text(
        json.dumps({"jobs": {"worker": ["h1", "h2"]}, "hosts": {"h2": offline}})
    )
    env |= {"HF_TOKEN": TOKEN}
    flags = ["--cluster=cluster.yaml", "--run-dir=out", "--set=model.pretrained=test/private"]
    with Lab(tmp_path / "lab") as lab:
        hub.downloads.clear()
        first = lab.dlctl(
            "train", "run.yaml", *flags, "--set=optimizer.args.lr=0.02", cwd=project, env=env
        )
        assert first.code == 0, first
        assert "[[blue stone<|end|>" in first.stdout and "0 cut at max_length 512" in first.stdout
        assert "h1: downloading model.safetensors" in first.stdout
        assert "h2: cannot download test/private, so it gets the weights from here" in first.stdout
        assert hub.downloads.count("model.safetensors") == 2  # One is the launcher's, for h2.

        hub.publish(
            "test/private", tiny_models.save(tmp_path / "newer", num_hidden_layers=1), gated=True
        )
        second = lab.dlctl("train", "--resume=out", "--set=training.epochs=4", cwd=project, env=env)
        assert second.code == 0, second
        assert hub.downloads.count("model.safetensors") == 2
        out = project / "out"
        assert load_yaml((out / "run.yaml").read_text())["model"]["revision"] == commit
        assert not [p for p in out.rglob("*") if p.is_file() and TOKEN.encode() in p.read_bytes()]

        started = lab.start("serve", "out", "--port=0", "--hosts=h1", cwd=project, env=env)
        with ServeProcess(started) as server:
            client = openai.OpenAI(base_url=f"http://{server.address}/v1", api_key="none")
            reply = client.chat.completions.create(model="project", messages=fact[:1])
        assert reply.choices[0].message.content == "blue stone"

    adapter = peft.PeftConfig.from_pretrained(out / "model")
    assert (adapter.base_model_name_or_path, adapter.revision) == ("test/private", commit)
    model = peft.PeftModel.from_pretrained(
        peft.auto.AutoModelForCausalLM.from_pretrained(base), out / "model"
    )
    words = tiny_models.tokenizer()
    prompt = torch.tensor(
        [words.apply_chat_template(fact[:1], add_generation_prompt=True)["input_ids"]]
    )
    assert (
        words.decode(model.generate(input_ids=prompt)[0, prompt.shape[1] :]) == "blue stone<|end|>"
    )


@pytest.mark.slow
def test_a_folder_is_shipped_apart_from_the_code_and_must_stay_the_same(project, lab):
    tiny_models.save(project / "base")
    flags = ["--hosts=h1", "--run-dir=out", "--set=model.pretrained=base", "--no-memory-check"]
    outcome = lab.dlctl("train", "run.yaml", *flags, cwd=project)
    assert outcome.code == 0, outcome
    assert not (project / "out/code/base").exists()
    exported = lab.dlctl("export", "out", "merged", "--merge", "--json", cwd=project).json
    assert exported["kind"] == "transformers" and "chat_template.jinja" in exported["files"]

    tiny_models.save(project / "base", initializer_range=0.1)
    refused = lab.dlctl("train", "--resume=out", cwd=project)
    assert (refused.code, "put back the files" in refused.stderr) == (2, True), refused
