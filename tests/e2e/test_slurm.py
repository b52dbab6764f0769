"""Tests `--slurm` against a real Slurm cluster of two nodes."""

import json
import os
import shlex
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from tests.support import command, wait_until
from tests.support.command import events_of
from tests.support.slurm import SlurmLab
from tests.support.wheels import write_wheel

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

TWO_NODES = ["--slurm", "--set=cluster.slurm.nodes=2"]
# The hook holds a run at step 30 for as long as the file `hold` exists.
HOLD = """
import os, time
import dlctl

class Hold(dlctl.Hook):
    def post_update(self, context):
        if context.step >= 30 and os.path.exists(os.environ["HOLD"]):
            time.sleep(0.5)
"""
COUNTS = """
import os, signal, sys, time
count = int(open("count").read()) if os.path.exists("count") else 0
signal.signal(signal.SIGTERM, lambda *_: sys.exit(open("count", "w").write(str(count + 1)) and 0))
print("start", count, *map(os.getenv, ["WORLD_SIZE", "CUDA_VISIBLE_DEVICES", "SECRET"]))
time.sleep(0 if count >= int(sys.argv[1]) else 300)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with SlurmLab(tmp_path_factory.mktemp("slurm") / "lab") as lab:
        yield lab


@pytest.fixture
def lab(cluster):
    yield cluster
    left = cluster.queue()
    for job in left:
        cluster.slurm("scancel", job)
    wait_until(lambda: not cluster.queue(), 60)
    assert set(left.values()) <= {"COMPLETING"}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "100% my $(prøject)").mkdir()
    (folder / "a.py").write_text(COUNTS)
    return folder


def job_of(run):
    path = run / "slurm.json"
    return wait_until(lambda: path.exists() and json.loads(path.read_text())["id"], 60)


def wait_for_log(run, text, rank=0):
    log = run / f"logs/worker-{rank}.log"
    wait_until(lambda: log.exists() and text in log.read_text(), 90)


def test_a_killed_worker_and_a_requeue_end_with_the_calm_weights(lab, project):
    (project / "hold.py").write_text(HOLD)
    train = ["train", "run.yaml", *TWO_NODES, "--json", f"--env=HOLD={project}/hold"]
    train += [
        "--set=hooks=[hold.py:Hold]",
        "--max-restarts=1",
        "--set=training.steps=900",
    ]
    train.append("--set=data.loaders=1")
    calm = lab.dlctl(*train, "--run-dir=calm", cwd=project)
    assert (calm.code, "is RUNNING on n1 (slurm-1), n2 (slurm-2)" in calm.stderr) == (0, True), calm

    (project / "hold").touch()
    launcher, out = lab.start(*train, "--run-dir=out", cwd=project), project / "out"

    def has_reached(step, generation):
        progress = events_of(out, "progress")
        return any(e["step"] >= step and e["generation"] == generation for e in progress)

    wait_until(lambda: has_reached(30, 0), 120)
    os.kill(events_of(out, "started")[-1]["pid"], signal.SIGKILL)
    wait_until(lambda: has_reached(32, 1), 60)
    tasks = lab.dlctl("stacks", "out", "--json", cwd=project).json["tasks"]
    assert [each["stack"][:5] for each in tasks] == ["Stack"] * 2
    lab.slurm("scontrol", "requeue", job := job_of(out))
    wait_until(lambda: lab.queue()[job] == "PENDING", 60)
    status = lab.dlctl("status", "out", cwd=project).stdout
    assert f"waiting (Slurm job {job} is PENDING (BeginTime))" in status
    assert lab.dlctl("train", "--resume=out", cwd=project).code == 4
    (project / "hold").unlink()
    last_step = events_of(out, "progress")[-1]["step"]
    lab.start_requeued(job)
    outcome = command.finish(launcher)
    assert (outcome.code, outcome.json["restarts"]) == (0, 1), outcome
    assert last_step <= events_of(out, "plan")[-1]["start"]["step"] < 900
    weights = [load_file(project / run / "model.safetensors") for run in ("out", "calm")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert lab.agent_folders() == [] == list(lab.home.glob(".cache/dlctl/agents/*"))


def test_a_script_gets_slurms_gpus_and_is_cancelled_and_resumed(lab, folder):
    flags = [*TWO_NODES, "--set=cluster.slurm.gpus_per_node=2", "--outputs=count", "--run-dir=out"]
    flags.append("--set=cluster.slurm.options=['--comment=$(touch owned); `x`']")
    launcher = lab.start("train", "a.py", *flags, "--", 1, cwd=folder)
    wait_for_log(folder / "out", "start 0 4 0,1", rank=3)
    wait_for_log(folder / "out", "start 0")
    assert "$(touch owned); `x`" in lab.slurm("scontrol", "show", "job", job_of(folder / "out"))
    lab.slurm("scancel", job_of(folder / "out"))
    stopped = command.finish(launcher)
    assert (stopped.code, "nvidia-smi and torch find none" in stopped.stdout) == (143, True), (
        stopped
    )
    assert events_of(folder / "out", "fault") == []
    (folder / "a.py").write_text(COUNTS.replace('"start"', '"new"'))
    resumed = lab.dlctl("train", "--resume=out", "--update-code", cwd=folder)
    assert '"new"' in (folder / "out/code/a.py").read_text()
    assert (resumed.code, "[worker:3] new 1 4" in resumed.stdout) == (0, True), resumed
    assert not list(folder.rglob("owned"))


def test_at_the_time_limit_a_run_is_queued_again(lab, folder):
    flags = ["--slurm", "--set=cluster.slurm.time=1m", "--outputs=count", "--run-dir=out"]
    assert lab.dlctl("train", "a.py", *flags, "--detach", "--", 1, cwd=folder).code == 0
    wait_for_log(folder / "out", "start 0")
    assert lab.processes_on_login_node() == []
    lab.start_requeued(job_of(folder / "out"))
    outcome = lab.dlctl("attach", "out", cwd=folder)
    assert outcome.code == 0, outcome
    assert "stopped at the time limit" in events_of(folder / "out", "end")[0]["error"]["message"]
    assert "start 1" in lab.dlctl("logs", "out", "-f", cwd=folder).stdout


def test_inside_a_users_job_that_is_requeued(lab, folder):
    train = shlex.join([*command.DLCTL, "train", "a.py", "--slurm", "--outputs=count", "--", "1"])
    sbatch = [
        "sbatch",
        "--parsable",
        "--nodes=2",
        "--ntasks-per-node=2",
        "--gpus-per-node=1",
        "--output=../job.log",
    ]
    job = lab.slurm(*sbatch, f"--wrap=exec {train}", cwd=folder)
    [run] = wait_until(lambda: list(folder.glob("runs/*")), 60)
    for rank in (0, 1):
        wait_for_log(run, "start 0 2", rank)
    lab.slurm("scontrol", "requeue", job)
    lab.start_requeued(job)
    wait_until(lambda: not lab.queue(), 60)
    [listed] = lab.dlctl("runs", "--json", cwd=folder).json
    assert listed["status"] == "succeeded"
    assert "start 1 2" in (run / "logs/worker-1.log").read_text()
    assert "gpus_per_node: 1" in (run / "run.yaml").read_text()


def test_a_waiting_job_shows_its_reason_and_can_be_stopped(lab, folder):
    flags = ["--slurm", "--set=cluster.slurm.options=[--begin=now+1hour]", "--run-dir=out"]
    flags.append("--set=cluster.slurm.account=team")
    launcher = lab.start("train", "a.py", *flags, "--", 0, cwd=folder)
    job = job_of(folder / "out")
    assert lab.slurm("squeue", "-h", "-j", job, "-o", "%a") == "team"
    assert any(f"Slurm job {job} is PENDING (BeginTime)" in line for line in launcher.stdout)
    assert lab.dlctl("stop", "out", "--json", cwd=folder).json["status"] == "stopped"
    assert command.finish(launcher).code == 143
    resumed = lab.dlctl("train", "--resume=out", "--set=cluster.slurm.options=[]", cwd=folder)
    assert resumed.code == 0, resumed


def test_through_a_login_node(lab, folder):
    laptop = {"SLURM_CONF": "/nowhere", "SECRET": "hunter2hunter2"}

    def dlctl(*arguments):
        return lab.dlctl(*arguments, cwd=folder, env=laptop)

    flags = [*TWO_NODES, "--set=cluster.slurm.login=hpc", "--outputs=count", "--env=SECRET"]
    started = dlctl("train", "a.py", *flags, "--run-dir=out", "--detach", "--", 1)
    assert started.code == 0, started
    wait_until(lambda: dlctl("logs", "out").stdout.count("start 0 2 None ***") == 2, 90)
    assert dlctl("status", "out", "--json").json["status"] == "running"
    wait_until(lambda: lab.processes_on_login_node() == [])
    assert dlctl("stop", "out", "--json").json["status"] == "stopped"
    assert (folder / "out/outputs/count").read_text() == "1"
    (folder / "out/data").symlink_to("/usr/share")
    resumed = dlctl("train", "--resume=out")
    assert (resumed.code, resumed.stdout.count("start 1 2")) == (0, 2), resumed
    assert [event["status"] for event in events_of(folder / "out", "end")] == [
        "stopped",
        "succeeded",
    ]
    assert (folder / "out/logs/worker-0.log").read_text().count("start") == 2
    assert not list(lab.servers["hpc"].home.glob(".cache/dlctl/*s/*-*"))
    assert not list(lab.servers["hpc"].home.glob(".cache/dlctl/runs/*"))


def test_a_run_file_through_a_login_node(lab, project):
    flags = [*TWO_NODES, "--set=cluster.slurm.login=hpc", "--set=tensorboard=true", "--run-dir=out"]
    outcome = lab.dlctl("train", "run.yaml", *flags, "--require=loss<0", cwd=project)
    assert (outcome.code, "--require loss<0: loss is" in outcome.stderr) == (5, True), outcome
    assert load_file(project / "out/model.safetensors")
    assert (project / "out/report.html").exists()


@pytest.mark.parametrize(
    ("flag", "code", "words"),
    [
        ("--set=cluster.slurm.partition=$(nope)", 2, "invalid partition specified: $(nope)"),
        ("--set=cluster.slurm.gpus_per_node=9", 2, "node configuration is not available"),
        ("--set=cluster.slurm.nodes=3", 2, "never start the job: Partition"),
        ("--set=cluster.slurm.time=48h", 2, "more nodes, time, GPUs or memory than a job may"),
        ("--hosts=n[1,9]", 2, "Invalid node name"),
        ("--env=PATH=/nowhere", 4, "has no sinfo"),
    ],
)
def test_what_slurm_refuses_leaves_no_job_and_no_folder(lab, folder, flag, code, words):
    env = {"PATH": "/nowhere"} if code == 4 else {}
    outcome = lab.dlctl("train", "a.py", "--slurm", flag, cwd=folder, env=env)
    assert (outcome.code, words in outcome.stderr) == (code, True), outcome
    assert (lab.queue(), os.listdir(folder)) == ({}, ["a.py"])


def test_memory_is_checked_before_the_job_is_queued(lab, project):
    model = {"factory": "torch.nn:Linear", "args": {"in_features": 50_000, "out_features": 50_000}}
    example = [{"shape": [50_000]}, {"shape": [], "dtype": "int64"}]
    flags = [f"--set=model={json.dumps(model)}", f"--set=example={json.dumps(example)}"]
    outcome = lab.dlctl("train", "run.yaml", "--slurm", *flags, "--set=data.eval=null", cwd=project)
    assert (outcome.code, "and has 7.8 GiB" in outcome.stderr) == (3, True), outcome
    assert not (project / "runs").exists()


def test_requirements_are_installed_before_the_job_is_queued(lab, folder, tmp_path):
    (folder / "a.py").write_text("import only_on_login; print('imported')")
    write_wheel(wheels := tmp_path / "wheels", "only_on_login", "1.0", {"only_on_login.py": ""})
    (folder / "requirements.txt").write_text(f"--no-index\n-f {wheels}\nonly_on_login\n")
    flags = ["--slurm", "--set=cluster.slurm.options=[--hold]", "--run-dir=out", "--detach"]
    flags.append("--set=environment.requirements=requirements.txt")
    started = lab.dlctl("train", "a.py", *flags, cwd=folder)
    assert (started.code, "is PENDING (JobHeldUser)" in started.stdout) == (0, True), started
    shutil.rmtree(wheels)  # the nodes cannot reach the packages' source
    lab.slurm("scontrol", "release", job_of(folder / "out"))
    outcome = lab.dlctl("attach", "out", cwd=folder)
    assert (outcome.code, (folder / "out/logs/worker-0.log").read_text()) == (0, "imported\n"), (
        outcome
    )


def test_a_refused_resume_leaves_the_run_as_it_was(lab, project):
    assert lab.dlctl("train", "run.yaml", "--slurm", "--run-dir=out", cwd=project).code == 0
    kept = [project / "out" / name for name in ("run.yaml", "code/nets.py", "model.safetensors")]
    before = [path.read_bytes() for path in kept]
    with (project / "nets.py").open("a") as file:
        file.write("\ndef other(): return nn.LazyLinear(77)\n")
    resume = ["train", "--resume=out", "--update-code", "--no-memory-check"]
    for flag in ("--set=cluster.slurm.partition=typo", "--set=model=nets.py:other"):
        outcome = lab.dlctl(*resume, flag, "--set=training.epochs=3", cwd=project)
        assert outcome.code == 2, outcome
        assert [path.read_bytes() for path in kept] == before
        assert lab.dlctl("status", "out", "--json", cwd=project).json["status"] == "succeeded"


def test_a_folder_that_is_gone_from_the_login_node(lab, folder):
    flags = ["--slurm", "--set=cluster.slurm.login=hpc", "--run-dir=out", "--detach"]
    assert lab.dlctl("train", "a.py", *flags, "--", 0, cwd=folder).code == 0
    wait_until(lambda: not lab.queue(), 60)
    shutil.rmtree(lab.servers["hpc"].home / ".cache/dlctl/runs")
    assert "folder on the login node is gone" in lab.dlctl("status", "out", cwd=folder).stdout
    assert lab.dlctl("train", "--resume=out", cwd=folder).code == 0


def test_a_sweep_submits_a_job_for_each_variant_and_goes_on_after_ctrl_c(lab, folder):
    sweep = ["sweep", "a.py", "--slurm", "--vary=n=0,1", "--outputs=count", "--json", "--", "{n}"]
    process = lab.start(*sweep, cwd=folder)
    [quick], [held] = (wait_until(lambda n=n: list(folder.glob(f"runs/a-n-{n}-*"))) for n in (0, 1))
    wait_for_log(held, "start 0")
    wait_until(lambda: events_of(quick, "end"))
    process.send_signal(signal.SIGINT)
    stopped = command.finish(process)
    assert stopped.code == 130, stopped
    assert [run["status"] for run in stopped.json["runs"]] == ["succeeded", "stopped"]
    outcome = lab.dlctl(*sweep, cwd=folder)
    assert [run["status"] for run in outcome.json["runs"]] == ["succeeded"] * 2, outcome
    assert [len(events_of(each, "started")) for each in (quick, held)] == [1, 2]
