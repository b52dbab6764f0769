"""Training on GPU hosts over SSH. Each host's login sets up a fake nvidia-smi and torch."""

import json
import os
import shutil
import subprocess

import pytest

import dlctl
from tests.support import ROOT
from tests.support.command import events_of
from tests.support.gpu_hosts import (
    A100,
    MISMATCH,
    NGC,
    V100,
    torch_files,
    write_command,
    write_files,
    write_nvidia_smi,
)
from tests.support.lab import Lab
from tests.support.wheels import write_wheel

pytestmark = pytest.mark.slow

CUDA_13 = torch_files("2.13.0+cu130", "13.0")
FULL = A100._replace(used_mib=80_000)
ANY_DEVICE = "--set=training.device=auto"
OLD_PYTHON = os.environ.get("DLCTL_TEST_OLD_TORCH_PYTHON")
# This imports the real torch, but a task that selects its GPU prints the selection and fails.
STOPS_AT_THE_GPU = """
import os, sys, time
sys.path.remove(os.path.dirname(os.path.dirname(__file__)))
del sys.modules["torch"]
import torch

def set_device(device):
    print("gets", device, *map(os.getenv, ["LOCAL_RANK", "CUDA_VISIBLE_DEVICES", "NCCL_DEBUG"]))
    open(os.path.expanduser("~/rank-" + os.environ["RANK"]), "w").close()
    while sum(name.startswith("rank-") for name in os.listdir(os.environ["HOME"])) < 2:
        time.sleep(0.05)
    raise RuntimeError("there is no GPU")

torch.cuda.set_device = set_device
"""


@pytest.fixture(scope="module")
def private_lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("gpu-lab")) as lab:
        yield lab


@pytest.fixture
def set_up(private_lab):
    """A function that gives a host a torch and GPUs, which only an interactive login sets up."""

    def set_up(name, torch, cards=(), driver="580.65.06", exports=""):
        home = private_lab.servers[name].home
        for folder in ("module", ".cache"):
            shutil.rmtree(home / folder, ignore_errors=True)
        write_files(module := home / "module", torch)
        if cards:
            write_nvidia_smi(module, cards, driver)
        exports += " PATH=~/module:$PATH PYTHONPATH=~/module PIP_NO_INDEX=1 UV_OFFLINE=1"
        (home / ".profile").write_text(f"case $- in *i*) export {exports} ;; esac")
        return module

    return set_up


def test_a_script_gets_its_logins_variables_and_the_free_gpus(private_lab, set_up, tmp_path):
    exports = "CUDA_VISIBLE_DEVICES=1,2,3 LD_LIBRARY_PATH=/opt/lib NCCL_DEBUG=WARN NCCL_ALGO=Ring"
    module = set_up("h1", torch_files(NGC, "12.9"), [A100, FULL, A100, A100], exports=exports)
    (module / "nccl.conf").write_text("NCCL_SOCKET_IFNAME=ib0\n")
    set_up("h2", torch_files(NGC, "12.9"), [A100])
    (tmp_path / "a.py").write_text("import json, os; print(json.dumps(dict(os.environ)))")
    flags = [
        "--env=NCCL_ALGO=Tree",
        f"--set=cluster.hosts.h1.variables.NCCL_CONF_FILE={module}/nccl.conf",
    ]
    outcome = private_lab.dlctl(
        "train", "a.py", "--hosts=h1,h2", "--run-dir=out", "--json", *flags, cwd=tmp_path
    )
    assert outcome.code == 0, outcome
    first, second = (json.loads((tmp_path / f"out/logs/worker-{n}.log").read_text()) for n in "01")
    names = ["CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH", "NCCL_DEBUG", "NCCL_ALGO"]
    assert [first[name] for name in names] == ["2,3,1", "/opt/lib", "WARN", "Tree"]
    assert str(module) in first["PATH"].split(":")
    assert (first.get("NCCL_SOCKET_IFNAME"), second["NCCL_SOCKET_IFNAME"]) == (None, "=lo")
    [warning] = outcome.json["warnings"]
    assert "uses 2 GPUs, and 1 more is idle" in warning
    assert (module / "calls").read_text() == "\n", "nvidia-smi ran once"


def test_local_rank_is_the_index_of_a_workers_gpu(private_lab, set_up, project):
    torch = CUDA_13 | {"torch/__init__.py": STOPS_AT_THE_GPU}
    set_up("h1", torch, [A100] * 4, exports="CUDA_VISIBLE_DEVICES=1,2,3 NCCL_DEBUG=WARN")
    flags = ["--nproc-per-node=gpu", "--set=cluster.defaults.devices=[cuda:2, cuda:1]"]
    flags += ["--no-memory-check", "--max-restarts=0", "--run-dir=out", ANY_DEVICE]
    outcome = private_lab.dlctl("train", "run.yaml", "--hosts=h1", *flags, cwd=project)
    assert "there is no GPU" in outcome.stderr, outcome
    for rank in range(2):
        log = (project / f"out/logs/worker-{rank}.log").read_text()
        assert f"gets cuda:{rank} {rank} 3,2,1 WARN" in log
    [generation] = events_of(project / "out", "generation")
    assert [task["device"] for task in generation["tasks"]] == ["cuda:2", "cuda:1"]


@pytest.mark.parametrize(
    ("torch", "cards", "driver", "message"),
    [
        (torch_files("2.5.1+cu124", "12.4"), [A100], "580.1", "has torch 2.5.1+cu124, and dlctl"),
        (CUDA_13, [A100], "535.104.05", "needs driver 580 or newer, but the driver is 535.104.05"),
        (torch_files("2.13.0+cpu"), [A100], "580.1", "h1: torch 2.13.0+cpu is a CPU build"),
        (
            torch_files("2.8.0", "12.8", architectures="sm_80 sm_90"),
            [V100],
            "580.1",
            "h1: torch 2.8.0 has no kernels for its Tesla V100 (compute capability 7.0)",
        ),
    ],
)
def test_an_unsuitable_host_is_refused_before_anything_is_shipped(
    private_lab, set_up, project, torch, cards, driver, message
):
    home = set_up("h1", torch, cards, driver).parent
    flags = ["--hosts=h1", "--no-memory-check", "--set=environment.requirements=[greeting]"]
    outcome = private_lab.dlctl("train", "run.yaml", *flags, ANY_DEVICE, cwd=project)
    assert (outcome.code, message in outcome.stderr) == (4, True), outcome
    assert "--set 'environment.requirements=[torch==" in outcome.stderr
    files = [path for path in (home / ".cache").rglob("*") if path.is_file()]
    assert {path.parent.name for path in files} <= {"bytecode"}  # the agent's own, compiled there


def test_a_pin_replaces_a_modules_torch_that_cannot_use_the_gpus(private_lab, set_up, tmp_path):
    write_wheel(index := tmp_path / "index", "torch", "2.10.0", torch_files("2.10.0+cu128", "12.8"))
    set_up("h1", CUDA_13, [V100], "535.104.05", f"PIP_FIND_LINKS={index} UV_FIND_LINKS={index}")
    (folder := tmp_path / "project").mkdir()
    (folder / "a.py").write_text("import torch; print('uses', torch.__version__)")
    train = [
        "train",
        "a.py",
        "--hosts=h1",
        "--set=environment.requirements=[torch>=2.10,torch<2.11]",
    ]
    absent = private_lab.dlctl(*train, "--set=cluster.defaults.devices=[cuda:1]", cwd=folder)
    assert ("h1 has no cuda:1" in absent.stderr, "installing" in absent.stdout) == (True, False)
    outcome = private_lab.dlctl(*train, cwd=folder)
    assert (outcome.code, "uses 2.10.0+cu128" in outcome.stdout) == (0, True), outcome
    assert "worker:0 on h1, cuda:0" in outcome.stdout


def test_a_failing_nvidia_smi_is_an_error_unless_cpus_are_asked_for(private_lab, set_up, tmp_path):
    write_command(set_up("h1", CUDA_13), "nvidia-smi", f"echo '{MISMATCH}'; exit 18")
    (tmp_path / "a.py").touch()
    train = ["train", "a.py", "--hosts=h1"]
    refused = private_lab.dlctl(*train, cwd=tmp_path)
    assert (refused.code, f"h1: nvidia-smi failed: {MISMATCH}" in refused.stderr) == (4, True)
    assert "--set 'cluster.defaults.devices=[cpu]'" in refused.stderr
    assert private_lab.dlctl(*train, "--set=cluster.defaults.devices=[cpu]", cwd=tmp_path).code == 0


def test_cluster_check_shows_what_works(private_lab, set_up, tmp_path):
    set_up("h1", CUDA_13, [A100, FULL])
    set_up("h2", CUDA_13, [V100], "535.104.05")
    check = ["cluster", "check", "--hosts=h1,h2", "--json"]
    outcome = private_lab.dlctl(*check, cwd=tmp_path, env={"COLUMNS": "200"})
    first, second = outcome.json["hosts"].values()
    assert (outcome.code, outcome.json["error"]["host"]) == (4, "h2")
    assert (first["driver"], first["torch_backend"], first["problem"]) == (
        "580.65.06",
        "CUDA 13.0",
        None,
    )
    assert first["devices"][1] | {"uuid": None} == {
        "device": "cuda:1",
        "uuid": None,
        "name": "NVIDIA A100",
        "capability": "8.0",
        "free_bytes": 1920 << 20,
        "total_bytes": 80 << 30,
        "usable": True,
    }
    assert "needs driver 580" in second["problem"]
    rows = [" ".join(line.split()) for line in outcome.stderr.splitlines()]
    torch = "2.13.0+cu130 (CUDA 13.0)"
    assert f"h1 {torch} 580.65.06 2 × NVIDIA A100 (8.0) 1.9 GiB to 79.5 GiB yes" in rows, outcome
    assert f"h2 {torch} 535.104.05 1 × Tesla V100 (7.0) 31.5 GiB no" in rows

    set_up("h2", torch_files(NGC, "12.9"), [V100], "535.104.05")
    outcome = private_lab.dlctl(*check, cwd=tmp_path)
    assert (outcome.code, outcome.json["builds_match"]) == (4, False)
    assert "cannot work together" in outcome.stderr


def test_nproc_per_node_trains_a_run_file_and_is_kept_on_resume(project, monkeypatch):
    monkeypatch.chdir(project)
    fixed = {"cluster.jobs.worker": ["localhost"], "data.repartition": "never"}
    options = {"memory_check": False}
    result = dlctl.train("run.yaml", nproc_per_node=2, overrides=fixed, run_dir="out", **options)
    [generation] = events_of(result.run_dir, "generation")
    assert [task["rank"] for task in generation["tasks"]] == [0, 1]

    options |= {"resume": "out", "dry_run": True}
    assert dlctl.train(hosts="h9", **options).config["training"]["nproc_per_node"] == 2
    with pytest.raises(dlctl.SpecError, match="1 workers cannot keep the shares of 2"):
        dlctl.train(nproc_per_node=1, **options)
    fewer = dlctl.train(nproc_per_node=1, overrides=["data.repartition=on-resize"], **options)
    assert fewer.config["training"]["nproc_per_node"] == 1


def test_a_dry_run_shows_the_workers_of_each_host(private_lab, project):
    plan = ["train", "run.yaml", "--hosts=a,b", "--dry-run", "--no-memory-check", ANY_DEVICE]
    outcome = private_lab.dlctl(*plan, "--nproc-per-node=2", cwd=project)
    assert "worker:3 on b" in outcome.stdout, outcome
    outcome = private_lab.dlctl(*plan, "--nproc-per-node=gpu", cwd=project)
    assert "worker:1 on b, and one more for each further GPU" in outcome.stdout, outcome
    with pytest.raises(dlctl.SpecError, match=r"--nproc-per-node.* training.device is cpu"):
        dlctl.train(project / "run.yaml", nproc_per_node="gpu", overrides=["training.device=cpu"])


@pytest.mark.oldest_torch
@pytest.mark.skipif(not OLD_PYTHON, reason="needs DLCTL_TEST_OLD_TORCH_PYTHON")
def test_hosts_train_with_the_older_torch_that_they_have(tmp_path):
    show = "import torch; print(torch.__version__, torch.__file__)"
    version, path = subprocess.check_output([OLD_PYTHON, "-c", show], text=True).split()
    project = shutil.copytree(ROOT / "examples/digits", tmp_path / "digits")
    with (project / "digits.py").open("a") as source:
        source.write(f"\n{show}\n")
    flags = ["--hosts=h1,h2", "--nproc-per-node=2", "--set=cluster.defaults.python=python3"]
    with Lab(tmp_path / "lab") as lab:
        for server in lab.servers.values():
            (server.home / ".profile").write_text(f'PATH="{os.path.dirname(OLD_PYTHON)}:$PATH"')
        outcome = lab.dlctl("train", "run.yaml", *flags, "--run-dir=out", "--json", cwd=project)
        assert outcome.code == 0, outcome
        assert list(lab.folder.glob("*/home/.cache/dlctl/shared/python-*")) == []
        sharded = lab.dlctl("train", "run.yaml", *flags, "--set=sharding.over=all", cwd=project)
    assert f"FSDP2 of torch 2.8 or newer, and h1 has torch {version}" in sharded.stderr, sharded
    assert outcome.json["metrics"]["eval_accuracy"] > 0.95
    assert [host["torch"] for host in events_of(project / "out", "host")] == [version] * 2
    for rank in range(4):
        assert f"{version} {path}" in (project / f"out/logs/worker-{rank}.log").read_text()
