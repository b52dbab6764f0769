"""Tests `dlctl plan` over SSH, and on a slow link between network namespaces."""

import json
import os
import shlex
import signal

import pytest
from safetensors.torch import load_file

import dlctl
from tests.support import command, wait_until
from tests.support.gpu_hosts import A100
from tests.support.lab import Lab
from tests.support.namespaces import NetworkLab
from tests.support.project import nets, sets
from tests.support.reference import assert_same_weights, train_plainly
from tests.support.shared_hosts import SharedHosts

MIB = 1 << 20
WAITS = """
import os, time, torch

def build(mark, width):
    open(mark, "a").close()
    while not os.path.getsize(mark):
        time.sleep(0.05)
    return torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(4)))

def rows():
    return [(torch.zeros(100_000), 0)] * 4
"""


def train_as_printed(lab, project, line, out="out"):
    program, *words = shlex.split(line)
    outcome = lab.dlctl(*words, "--run-dir", out, cwd=project)
    assert (program, outcome.code) == ("dlctl", 0), outcome
    return outcome


def test_a_plan_names_a_missing_host_and_its_exact_options_keep_the_result(tmp_path, project):
    with Lab(tmp_path / "lab") as lab:
        lab.add_alias("down", "127.0.0.1", 1)
        hook = {"factory": "watchers.py:At", "args": {"do": "fail", "rank": 0}}
        flags = ["--hosts=h1,down,h2", "--set=training.batch_size=2"]
        outcome = lab.dlctl(
            "plan", "run.yaml", *flags, f"--set=hooks=[{hook}]", "--json", cwd=project
        )
        assert outcome.code == 0, outcome
        plan, options = outcome.json, outcome.json["options"]
        assert list(plan["left_out"]) == ["down"] and "left out: down" in outcome.stderr
        assert {(link["from"], link["to"]) for link in plan["links"]} == {
            ("h1", "h2"),
            ("h2", "h1"),
        }
        speeds = [option["examples_per_second"] for option in options]
        assert speeds == sorted(speeds, reverse=True)
        assert {(",".join(each["hosts"]), each["exact"]) for each in options} >= {
            ("h1", True),
            ("h1,h2", True),
            ("h1,h2", False),
        }
        for each in options:  # The user's three workers had 6 examples a step, and 14 steps.
            assert each["examples_per_second"] * each["step_seconds"] == pytest.approx(6)
            assert each["total_seconds"] == pytest.approx(14 * each["step_seconds"])
            assert each["fits"] and each["required_bytes"] > 50 * MIB
        assert "changes the maths: each host trains alone" in outcome.stderr
        assert outcome.stderr.splitlines()[-1].strip() == plan["command"]
        wait_until(lambda: not lab.processes())
        assert (lab.agent_folders(), (project / "runs").exists()) == ([], False)

        train_as_printed(lab, project, plan["command"] + " --set hooks=[]", "first")
        [exact] = (each for each in options if each["exact"] and each["hosts"] == ["h1", "h2"])
        flags = dlctl.PlanOption(**exact).flags
        train_as_printed(lab, project, f"dlctl train run.yaml {flags} --set hooks=[]")
    weights = load_file(project / "out/model.safetensors")
    assert_same_weights(weights, train_plainly(nets.mlp, sets.points(), 6))


@pytest.mark.slow
def test_on_a_slow_link_all_reduce_comes_last_and_a_run_of_it_points_to_plan(tmp_path, project):
    wide = ["--hosts=h1,h2", "--set=model.args.hidden=30000"]  # 1.1 MB of gradients
    with NetworkLab(tmp_path / "lab") as lab:
        for host in lab.servers:
            lab.network.limit(host, "20mbit", burst="16kb")
        run = train_as_printed(lab, project, f"dlctl train run.yaml {shlex.join(wide)}", "slow")
        [line] = (each for each in run.stdout.splitlines() if each.startswith("  dlctl plan"))
        terminal = lab.dlctl(*shlex.split(line, comments=True)[1:], "--json", cwd=project)
        assert terminal.code == 0, terminal
        *_, last = options = terminal.json["options"]
        assert (last["hosts"], last["strategy"]) == (["h1", "h2"], "all-reduce")
        assert last["step_seconds"] > 0.9 * 1_080_000 * 8 / 20e6
        assert all(link["bytes_per_second"] < 1.1 * 20e6 / 8 for link in terminal.json["links"])
        assert ("One host beats two" in terminal.stderr) == (len(options[0]["hosts"]) == 1)
        [averaging] = (each for each in options if not each["exact"])
        train_as_printed(
            lab, project, f"dlctl train run.yaml {dlctl.PlanOption(**averaging).flags}"
        )


def run_file_with(project, cluster, **settings):
    run = {"model": "nets.py:mlp", "data": {"train": "sets.py:points"}, "cluster": cluster}
    (project / "run.yaml").write_text(json.dumps(run | settings))


@pytest.mark.slow
def test_a_batch_that_does_not_fit_is_accumulated(lab, project):
    model = {"factory": "nets.py:mlp", "args": {"hidden": 200_000}}
    data = {"train": {"factory": "sets.py:points", "args": {"count": 1024}}}
    run_file_with(project, {"jobs": {"worker": ["h1"]}}, model=model, data=data)
    sizes = ["--set=training.batch_size=256", "--set=training.device=cpu"]
    report = lab.dlctl("memory-report", "run.yaml", sizes[1], "--json", cwd=project).json
    memory = f"--set=cluster.defaults.memory={report['required_bytes'] + 150 * MIB}"
    outcome = lab.dlctl("plan", "run.yaml", *sizes, memory, "--json", cwd=project)
    assert outcome.code == 0, outcome
    first, *_, last = outcome.json["options"]
    assert first["accumulate"] > 1 and first["batch_size"] * first["accumulate"] == 256
    assert (last["hosts"], last["fits"], last["step_seconds"]) == (["h1*2"], False, None)
    train_as_printed(lab, project, outcome.json["command"])


@pytest.mark.slow
@pytest.mark.sharding
def test_a_model_that_fits_no_host_is_sharded_over_both(lab, project):
    model = {"factory": "sharded.py:Classifier", "args": {"width": 2500}}
    training = {"batch_size": 2, "steps": 1, "device": "cpu"}
    run_file_with(project, {"jobs": {"worker": ["h1", "h2"]}}, model=model, training=training)
    whole, sharded = (
        lab.dlctl("memory-report", "run.yaml", *flags, "--json", cwd=project).json["required_bytes"]
        for flags in (["--workers=1"], ["--set=sharding.over=all"])
    )
    # The two hosts are one machine, whose memory their workers divide.
    assert sharded < 0.9 * whole
    budget = f"--set=cluster.defaults.memory={2 * round(1.05 * sharded)}"
    outcome = lab.dlctl("plan", "run.yaml", budget, "--json", cwd=project)
    assert outcome.code == 0, outcome
    [both] = (each for each in outcome.json["options"] if each["hosts"] == ["h1", "h2"])
    assert (both["sharding"], both["exact"], both["step_seconds"] > 0) == ("all", True, True)


@pytest.mark.slow
def test_free_gpus_are_claimed_and_nothing_fits(tmp_path):
    with SharedHosts(tmp_path / "lab") as hosts:
        busy = A100._replace(used_mib=600, process=(os.getpid(), "/opt/notebook"))
        hosts.set_cards("h1", [busy, A100])
        hosts.set_cards("h2", [busy, busy])
        mark = tmp_path / "building"
        (hosts.project / "waits.py").write_text(WAITS)
        run_file_with(
            hosts.project,
            str(hosts.spec()),
            model={"factory": "waits.py:build", "args": {"mark": str(mark), "width": 100_000}},
            data={"train": "waits.py:rows"},
            training={"batch_size": 1},
        )
        launcher = hosts.start("plan", "run.yaml", "--json", cwd=hosts.project)
        wait_until(mark.exists, 90)
        [h1, h2] = hosts.run("ps", hosts.spec(), "--json").json["hosts"]
        claims = [gpu["run"] and gpu["run"]["name"] for gpu in [*h1["gpus"], *h2["gpus"]]]
        assert claims == [None, "plan of project", None, None]
        mark.write_text("go on")
        outcome = command.finish(launcher, 200)
        assert (outcome.code, list(outcome.json["left_out"])) == (3, ["h2"]), outcome
        [nearest] = outcome.json["options"]
        assert (nearest["fits"], nearest["sharding"]) == (False, "all, offloaded")
        assert "that option is: dlctl train run.yaml --hosts h1 " in outcome.stderr
        [h1, _] = hosts.run("ps", hosts.spec(), "--json").json["hosts"]
        assert [gpu["run"] for gpu in h1["gpus"]] == [None, None]


@pytest.mark.slow
def test_ctrl_c_during_a_trial_leaves_nothing(tmp_path, project):
    with Lab(tmp_path / "lab", hosts=["h1"]) as lab:
        step = "--set=step={factory: nets.py:slow_step, args: {seconds: 2}}"
        launcher = lab.start("plan", "run.yaml", "--hosts=h1", step, cwd=project)
        wait_until(lambda: list(lab.folder.glob("h1/home/.cache/dlctl/agents/*/outputs/*")), 120)
        launcher.send_signal(signal.SIGINT)
        outcome = command.finish(launcher)
        assert (outcome.code, "Traceback" in outcome.stderr) == (130, False), outcome
        wait_until(lambda: not lab.processes())
        assert lab.agent_folders() == []


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["nets.py"], 2, "`dlctl plan` takes a run file"),
        (["run.yaml", "--hosts=nowhere.invalid"], 4, "nowhere.invalid"),
        (["run.yaml", "--set=cluster={slurm: {}}"], 2, "name hosts with --hosts"),
    ],
)
def test_bad_input(lab, project, arguments, code, words):
    lab.add_alias("nowhere.invalid", "127.0.0.1", 1)
    outcome = lab.dlctl("plan", *arguments, cwd=project)
    assert (outcome.code, words in outcome.stderr) == (code, True), outcome


@pytest.mark.slow
def test_a_step_that_fails_is_the_plans_error(project, monkeypatch):
    monkeypatch.chdir(project)
    poisoned = {"data.train": {"factory": "sets.py:poisoned", "args": {"index": 0}}}
    with pytest.raises(dlctl.TrainingError, match="not finite"):
        dlctl.plan("run.yaml", overrides=poisoned)
