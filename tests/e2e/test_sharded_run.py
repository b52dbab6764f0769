"""A model that is too large for one worker trains sharded, loses a host, and is served."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support import command, wait_until
from tests.support.command import events_of
from tests.support.namespaces import NetworkLab
from tests.support.project import sets, sharded
from tests.support.serving import model_in, request_of, serve

pytestmark = [pytest.mark.slow, pytest.mark.sharding]

SIZE = {"width": 384, "layers": 16}
SETTINGS = {
    "model": {"factory": "sharded.py:Transformer", "args": SIZE},
    "data.train": {"factory": "sets.py:sentences", "args": {"count": 96}},
    "optimizer": {"factory": "torch.optim:AdamW", "args": {"lr": 1e-4}},
    "checkpoint": {"every": 3, "fetch": "final"},
    "recovery": {"host_timeout": "4s"},
}
FLAGS = [f"--set={key}={json.dumps(value)}" for key, value in SETTINGS.items()]


@pytest.mark.timeout(600)
def test_a_sharded_run_outlasts_a_host_and_its_disk(tmp_path, project):
    with NetworkLab(tmp_path / "lab") as lab:
        asked = ["run.yaml", *FLAGS, "--set=sharding.over=all", "--workers=4", "--json"]
        report = lab.dlctl("memory-report", *asked, cwd=project).json
        each = int(1.14 * report["required_bytes"])  # enough for a quarter, with its headroom

        def train(folder, workers, *flags):
            # The hosts are on one machine, whose memory all the workers share.
            memory = f"--set=cluster.defaults.memory={workers * each}"
            arguments = ["train", "run.yaml", *FLAGS, memory, f"--run-dir={folder}", *flags]
            return lab.start(*arguments, cwd=project)

        refused = command.finish(train("alone", 1, "--hosts=h1"))
        assert (refused.code, "shard it over more workers" in refused.stderr) == (3, True), refused

        cluster = ["--hosts=h1,h2", "--nproc-per-node=2", "--set=sharding.over=auto"]
        cluster.append("--set=recovery.min_workers=2")
        calm = command.finish(train("calm", 4, *cluster), 240)
        assert calm.code == 0, calm
        assert "sharding: over: all, the least that fits" in calm.stdout + calm.stderr

        launcher, out = train("out", 4, *cluster), project / "out"

        def parts_on_h1():
            saved = (e for e in events_of(out, "saved") if e["host"] == "h1")
            return {e["part"] for e in saved if e["checkpoint"].startswith("step-000000006")}

        wait_until(lambda: parts_on_h1() >= {"course", *(f"shard-{n}-of-4" for n in range(4))}, 200)
        lab.crash("h2")
        shutil.rmtree(lab.servers["h2"].home / ".cache")
        [waiting] = wait_until(lambda: events_of(out, "waiting"))
        assert "would not fit in the memory of fewer than" in waiting["reason"]
        lab.boot("h2")
        outcome = command.finish(launcher, 240)
        assert outcome.code == 0, outcome
    assert [event["start"]["step"] for event in events_of(out, "plan")] in ([0, 6], [0, 9])
    weights = [load_file(project / run / "model.safetensors") for run in ("out", "calm")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)

    tokens = sets.sentences(3).tensors[0]
    with serve(out, "--port=0") as server:
        reply = server.ask(f"{server.model}/infer", request_of(tokens, datatype="INT64"))
    plain = model_in(out, lambda: sharded.Transformer(**SIZE))
    torch.testing.assert_close(reply["output_0"], plain(tokens), rtol=1e-4, atol=1e-4)
