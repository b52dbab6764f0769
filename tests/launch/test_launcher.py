"""What the launcher does without reaching a host."""

import pytest

from dlctl.launch.launcher import Launcher
from dlctl.spec.cluster.config import ClusterConfig
from dlctl.spec.load.script import load_script


def test_a_dry_run_on_another_cluster_places_the_tasks_there(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    file = load_script("train.py", False, hosts="a,b,c", flags=[])
    launcher = Launcher(file, run_dir=None, memory_check=True, require_fit=False)
    on_one = launcher.with_cluster(ClusterConfig(jobs={"worker": {0: "b"}}))
    assert on_one.plan().placement.worker_hosts == ["b"]
    assert launcher.plan().placement.worker_hosts == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("source", "overrides", "jobs"),
    [
        ("", [], {"worker"}),
        ("", ["script.all_jobs=true"], {"worker", "ps"}),
        ("TF_CONFIG = 1", [], {"worker", "ps"}),
        ("import os, dlctl", [], {"worker", "ps"}),
        ("import dlctl", ["script.all_jobs=false"], {"worker"}),
    ],
)
def test_a_script_gets_ps_tasks_only_if_it_can_tell_them_from_workers(
    tmp_path, monkeypatch, source, overrides, jobs
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(source)
    cluster = ClusterConfig(jobs={"worker": {0: "a"}, "ps": {0: "b"}})
    file = load_script("train.py", False, cluster=cluster, overrides=overrides, flags=[])
    plan = Launcher(file, run_dir=None, memory_check=True, require_fit=False).plan()
    assert {task.name.job for task in plan.placement.tasks} == jobs
