"""What the launcher does without reaching a host."""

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
