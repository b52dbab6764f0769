"""Tests `--keep-warm` over SSH: the next run is forked from it, and is never stale."""

import json

import psutil
import pytest

from tests.support import wait_until
from tests.support.lab import Lab
from tests.support.processes import read

pytestmark = pytest.mark.slow

# Python imports sitecustomize as it starts, so that stands in for a library that torch imports.
CODE = """
import json, os, torch

def build():
    return torch.nn.Linear(2, 2)

def data():
    return [(torch.zeros(2), 0)]

class Note:
    def on_end(self, context):
        import psutil, sitecustomize
        notes = {name: os.environ.get(name) for name in ("MY_SECRET", "MY_SETTING")}
        notes |= {"code": %r, "library": sitecustomize.VERSION}
        notes["forked_from"] = psutil.Process().parent().ppid()
        (context.output_dir / "notes.json").write_text(json.dumps(notes))
"""
RUN = {"model": "m.py:build", "data": {"train": "m.py:data"}, "hooks": ["m.py:Note"]}
SECRET = "correct-horse-battery"


class WarmLab(Lab):
    def __init__(self, folder):
        self.project, self.library = folder / "project", folder / "library"
        for each in self.project, self.library:
            each.mkdir()
        super().__init__(folder / "lab", hosts=["h1"])
        variables = {"PYTHONPATH": str(self.library)}
        cluster = {"jobs": {"worker": ["h1"]}, "defaults": {"variables": variables}}
        (self.project / "run.yaml").write_text(json.dumps(RUN | {"cluster": cluster}))
        self.edit("first")
        self.install("1")

    def edit(self, text):
        (self.project / "m.py").write_text(CODE % text)

    def install(self, version):
        (self.library / "sitecustomize.py").write_text(f"VERSION = {version!r}")

    def run(self, *arguments, **options):
        return self.dlctl(*arguments, cwd=self.project, **options)

    def train(self, *flags, **options):
        outcome = self.run("train", "run.yaml", "--json", *flags, **options)
        assert outcome.code == 0, outcome
        return json.loads(
            (self.project / outcome.json["run_dir"] / "outputs/notes.json").read_text()
        )

    def warm_parents(self):
        return [each.pid for each in self.processes() if "warm_parent" in read(each, "cmdline")]


@pytest.fixture
def lab(tmp_path):
    with WarmLab(tmp_path) as lab:
        yield lab


def test_the_next_run_is_warm_and_has_its_own_code_variables_and_secrets(lab):
    first = lab.train("--keep-warm=5m", "--env=MY_SECRET", env={"MY_SECRET": SECRET})
    parent = first["forked_from"]
    assert first["MY_SECRET"] == SECRET and parent in lab.warm_parents()
    assert SECRET not in psutil.Process(parent).environ().values()

    lab.edit("second")
    second = lab.train()
    assert (second["forked_from"], second["code"], second["MY_SECRET"]) == (parent, "second", None)

    other = lab.train("--env=MY_SETTING=1")
    assert (other["MY_SETTING"], other["forked_from"] == parent) == ("1", False)

    lab.install("22")
    upgraded = lab.train("--keep-warm=5m")
    assert (upgraded["library"], upgraded["forked_from"] == parent) == ("22", False)
    assert upgraded["forked_from"] in lab.warm_parents() and parent not in lab.warm_parents()

    [warm] = lab.run("ps", "run.yaml", "--json").json["hosts"][0]["warm"]
    assert 200 < warm["seconds_left"] <= 300
    listing = lab.run("ps", "run.yaml").stdout
    assert "kept warm: h1 for " in listing and listing.endswith("  dlctl train run.yaml\n")
    assert lab.run("clean", "--hosts=h1,localhost", "--json").json["hosts"]["h1"]["warm"] == 1
    wait_until(lambda: not lab.processes())


def test_a_warm_trace_sees_edited_code_and_the_parents_end_by_themselves(lab):
    lab.train("--keep-warm=15s")
    assert len(lab.warm_parents()) == 2, "the host has one, and this machine has one that traces"
    (lab.project / "m.py").write_text(CODE.replace("(2, 2)", "(2, 10**11)") % "huge")
    assert lab.run("train", "run.yaml").code == 3
    wait_until(lambda: not lab.processes(), 60)
    assert list(lab.folder.glob("h1/home/.cache/dlctl/warm/*")) == []


def test_an_early_trace_is_used_only_if_it_was_for_the_same_hosts(lab):
    def traces_and_parameters(width, *flags):
        code = (CODE % "").replace("Linear(2, 2)", f"Linear(2, {width})")
        (lab.project / "m.py").write_text(code)
        outcome = lab.run("train", "run.yaml", "--json", "-v", "--keep-warm=1m", *flags)
        assert outcome.code == 0, outcome
        log = outcome.stderr
        is_early = log.index("tracing for") < log.index("step report_hosts")
        events = (lab.project / outcome.json["run_dir"] / "events.jsonl").read_text()
        (memory,) = (e for e in map(json.loads, events.splitlines()) if e["type"] == "memory")
        return is_early, log.count("tracing for"), memory["report"]["parameters"]

    assert traces_and_parameters(2) == (False, 1, 6)
    assert traces_and_parameters(3) == (True, 1, 9)
    assert traces_and_parameters(4, "--set=training.threads=3") == (True, 2, 12)


def test_a_killed_parent_costs_only_time(lab):
    parent = lab.train("--keep-warm=5m", "--no-memory-check")["forked_from"]
    psutil.Process(parent).kill()
    assert lab.train("--no-memory-check")["forked_from"] != parent
    assert lab.run("ps", "run.yaml", "--json").json["hosts"][0]["warm"] == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run.yaml", "--keep-warm=soon"], "soon is not a duration"),
        (["run.yaml", "--keep-warm=30d"], "--keep-warm"),
        (["m.py", "--keep-warm=1m"], "is for run files"),
        (["run.yaml", "--keep-warm=1m", "--slurm"], "is not for Slurm"),
    ],
)
def test_bad_input(lab, arguments, words):
    outcome = lab.run("train", *arguments)
    assert (outcome.code, words in outcome.stderr) == (2, True), outcome
