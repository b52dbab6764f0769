"""Tests `dlctl serve` with other lengths than in training, with text, and with newer code."""

import os
import shutil

import numpy as np
import pytest
import torch
import tritonclient.http as triton
import yaml
from torch.testing import assert_close
from tritonclient.utils import InferenceServerException

from tests.support import PROJECT, command, wait_until
from tests.support.project.served import Tokens
from tests.support.serving import QUICK, ServeProcess, model_in, request_of, run_folder, serve
from tests.support.wheels import write_wheel

pytestmark = pytest.mark.slow

TEXT_PREDICT = """
import torch

def classify(model, texts):
    scores = model(torch.tensor([[len(text), 0.0, 0, 0, 0] for text in texts]))
    loud = [text.upper() for text in texts]
    return {"scores": scores, "loud": loud, "classes": ["a", "b", "c"]}
"""
TEXT_SETTINGS = "predict: later.py:classify\nexample: {text: {shape: [], dtype: string}}\n"
VERSION_PREDICT = """
import greeting

def predict(model, texts):
    return [greeting.VERSION] * len(texts)
"""


def test_any_length_that_the_model_takes_is_served(local_cluster, tmp_path):
    settings = {"model": "served.py:Tokens", "data.train": "served.py:eight_tokens"}
    settings["example"] = [{"shape": [8], "dtype": "int64"}, {"shape": [], "dtype": "int64"}]
    folder = run_folder(
        local_cluster, tmp_path, settings | {"predict": "served.py:with_batch_size"}
    )
    with serve(folder, *QUICK) as server:

        def ask(tokens):
            return server.ask(f"{server.model}/infer", request_of(tokens, datatype="INT64"))

        assert server.ask(server.model).json["inputs"][0]["shape"] == [-1, -1]
        for length, largest_batch in (3, 12), (8, 12), (16, 8), (40, 1):
            reply = ask(tokens := torch.randint(6, (12, length)))
            assert_close(reply["scores"], model_in(folder, Tokens)(tokens))
            assert reply["batch"].max() == largest_batch
        for length, cause in (2, "Kernel size"), (41, "range for positions"), (50, "the replica"):
            reply = ask(torch.zeros(1, length).long())
            assert reply.status == 400
            assert f"refuses this length: input_0 has shape [1, {length}]" in reply.json["error"]
            assert cause in reply.json["error"]
        other_cause = ask(torch.full([1, 20], 6))
        assert (other_cause.status, "length" in other_cause.json["error"]) == (500, False)
        assert server.metric("dlctl_replicas_lost_total") == 1


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A project with a run in `out`, and a `predict` for text that was written after it."""
    project = tmp_path_factory.mktemp("later") / "project"
    shutil.copytree(PROJECT, project, ignore=shutil.ignore_patterns("__pycache__"))
    run_file = (project / "run.yaml").rename(project / "tiny.yaml")
    flags = ["--run-dir=out", "--no-memory-check"]
    assert command.dlctl("train", run_file, *flags, cwd=project).code == 0
    (project / "later.py").write_text(TEXT_PREDICT)
    (project / "sets.py").unlink()  # only training needed it
    run_file.write_text(run_file.read_text() + TEXT_SETTINGS)
    return project


@pytest.fixture(scope="module")
def server(project):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in (project / "out").rglob("*")}

    before = contents()
    with serve(project / "out", "--port=0", "--update-code", "--batch-limit=2") as server:
        assert "memory: fits" in server.said
        yield server
    assert contents() == before


def ask_with_text(server, texts, binary):
    given = triton.InferInput("text", [len(texts)], "BYTES")
    given.set_data_from_numpy(np.array(texts, object), binary)
    wanted = [triton.InferRequestedOutput(name, binary) for name in ("loud", "scores")]
    return triton.InferenceServerClient(server.address).infer("test", [given], outputs=wanted)


@pytest.mark.parametrize("binary", [True, False])
def test_a_later_predict_takes_and_returns_text(server, binary):
    texts = ["één", "", 'a "quoted", [odd] one', "nul\0inside", "five"]
    result = ask_with_text(server, texts, binary)
    loud = [each.decode() if binary else each for each in result.as_numpy("loud")]
    assert loud == [text.upper() for text in texts]
    assert result.as_numpy("scores").shape == (5, 3)


def test_text_is_described_and_checked(server):
    config = triton.InferenceServerClient(server.address).get_model_config("test")
    assert config["input"] == [{"name": "text", "data_type": "TYPE_STRING", "dims": []}]
    assert [each["name"] for each in config["output"]] == ["scores", "loud"]
    example = server.ask(f"{server.model}/example").json
    assert server.ask(f"{server.model}/infer", example).status == 200
    example["inputs"][0]["data"] = [3]
    assert "is 3, which is not text" in server.ask(f"{server.model}/infer", example).json["error"]
    with pytest.raises(InferenceServerException, match="not UTF-8"):
        ask_with_text(server, [b"\xff"], binary=True)


def test_later_edits_do_not_reach_new_replicas(server, project):
    (project / "later.py").write_text("def classify(model, texts): raise ValueError")
    assert server.ask("/v2/repository/models/test/load", {}).status == 200
    assert ask_with_text(server, ["a"], binary=False).as_numpy("loud").tolist() == ["A"]


def test_update_code_names_what_is_missing(project, tmp_path):
    flags = [*QUICK, "--update-code"]
    wrong = command.dlctl("serve", "out", *flags, "--set=predict=later.py:absent", cwd=project)
    assert (wrong.code, "absent" in wrong.stderr) == (2, True), wrong
    moved = project.rename(tmp_path / "moved")
    try:
        gone = command.dlctl("serve", "out", *flags, cwd=moved)
    finally:
        moved.rename(project)
    assert (gone.code, "the project is no longer at" in gone.stderr) == (2, True), gone


def test_update_code_installs_the_projects_current_requirements(project, tmp_path, monkeypatch):
    # The run required version 1.0. The project now requires 2.0, and both are in a local folder.
    wheels = tmp_path / "wheels"
    for version in (1, 2):
        write_wheel(wheels, "greeting", f"{version}.0", {"greeting.py": f"VERSION = {version}"})
    folder = shutil.copytree(project / "out", tmp_path / "out")
    saved = yaml.safe_load((folder / "run.yaml").read_text())
    saved.setdefault("environment", {})["requirements"] = ["greeting==1.0"]
    (folder / "run.yaml").write_text(yaml.safe_dump(saved))
    (project / "versioned.py").write_text(VERSION_PREDICT)
    (project / "needs.txt").write_text("greeting==2.0\n")
    run_file, flags = project / "tiny.yaml", ["--update-code", "--set=predict=versioned.py:predict"]
    original = run_file.read_text()
    run_file.write_text(f"{original}environment: {{requirements: needs.txt}}\n")
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels), "PIP_CONFIG_FILE": os.devnull}
    offline["UV_OFFLINE"] = "1"
    try:
        process = command.start("serve", folder, *QUICK, *flags, cwd=tmp_path, env=offline)
        with ServeProcess(process, wait=False) as server:
            # The install comes on top of the usual time that a server has to start.
            wait_until(lambda: "installing" in server.said or process.poll() is not None)
            wait_until(lambda: "curl" in server.said or process.poll() is not None, 150)
            server.wait_until_serving()
            example = server.ask(f"{server.model}/example").json
            assert server.ask(f"{server.model}/infer", example)["output_0"].tolist() == [2]
    finally:
        run_file.write_text(original)
