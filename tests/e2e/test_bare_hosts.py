"""Training on hosts that lack packages which the run needs."""

import os
import venv
from importlib import metadata

import pytest
import torch
from packaging.requirements import Requirement
from safetensors.torch import load_file

from dlctl.hosts.environment.requirements import LIBRARIES
from tests.support.command import events_of
from tests.support.lab import Lab
from tests.support.project import nets, sets
from tests.support.reference import assert_same_weights, train_plainly
from tests.support.wheels import write_libraries, write_wheel

pytestmark = pytest.mark.slow


@pytest.fixture
def index(tmp_path):
    folder = tmp_path / "index"
    write_libraries(folder)
    for version in ("1.0", "2.0"):
        write_wheel(folder, "greeting", version, {"greeting.py": f"WORD = {version!r}"}, ["torch"])
    return folder


@pytest.fixture
def private_lab(tmp_path):
    with Lab(tmp_path / "lab") as lab:
        yield lab


def environments_of(server):
    return sorted(server.home.glob(".cache/dlctl/shared/python-*/content"))


def packages_in(environment):
    return {path.name.partition("-")[0] for path in environment.glob("lib/*/*/*.dist-info")}


def use_index(server, index):
    """Point pip at the index in ~/.profile, which a plain command over SSH does not read."""
    with (server.home / ".profile").open("a") as profile:
        profile.write(f"export PIP_NO_INDEX=1 PIP_FIND_LINKS={index} PIP_CONFIG_FILE=/dev/null\n")
        profile.write("unset PIP_CONSTRAINT\n")


def test_a_host_with_python_alone_trains_beside_one_that_has_torch(private_lab, index, project):
    with_torch, bare = private_lab.servers.values()
    venv.create(bare.home / "python")  # this Python has no pip either
    for server in (with_torch, bare):
        use_index(server, index)
    (project / "needs.txt").write_bytes("# mine\r\ngreeting<2\r\n".encode("utf-16"))
    (project / "nets.py").write_text(
        f"{(project / 'nets.py').read_text()}\nimport greeting\nassert greeting.WORD == '1.0'\n"
    )
    train = ["train", "run.yaml", "--hosts=h1,h2", "--set=environment.requirements=needs.txt"]
    train += ["--set=cluster.hosts.h2.python=~/python/bin/python"]
    outcome = private_lab.dlctl(*train, "--run-dir=out", cwd=project)
    assert outcome.code == 0, outcome
    assert "h2: installing torch==" in outcome.stdout
    weights = load_file(project / "out/model.safetensors")
    assert_same_weights(weights, train_plainly(nets.mlp, sets.points(), 8))
    assert events_of(project / "out", "memory"), (
        "the memory check ran on a host that has the package"
    )
    assert [packages_in(each) for each in environments_of(with_torch)] == [{"greeting"}]
    assert sorted(map(len, map(packages_in, environments_of(bare)))) == [1, len(LIBRARIES)]
    assert packages_in(bare.home / "python") == set()

    for wheel in index.iterdir():
        wheel.unlink()
    (project / "show.py").write_text("import dlctl, greeting")
    train[1] = "show.py"
    again = private_lab.dlctl(*train, cwd=project)
    assert (again.code, "installing" in again.stdout) == (0, False), again


def test_what_cannot_be_installed_is_named_and_leaves_nothing(private_lab, index, tmp_path):
    use_index(server := private_lab.servers["h1"], index)
    (folder := tmp_path / "project").mkdir()
    (folder / "a.py").touch()
    train = ["train", "a.py", "--hosts=h1", "--set=environment.requirements=[greeting>2]"]
    outcome = private_lab.dlctl(*train, cwd=folder)
    assert (outcome.code, "h1: cannot install greeting>2" in outcome.stderr) == (4, True), outcome
    assert "No matching distribution" in outcome.stderr
    assert (environments_of(server), os.listdir(folder)) == ([], ["a.py"])


def test_differing_torch_versions_are_caught_before_launch(private_lab, tmp_path):
    (old := tmp_path / "old/torch").mkdir(parents=True)
    (old / "__init__.py").touch()
    (old / "version.py").write_text("__version__ = '2.4.1+cu121'")
    (folder := tmp_path / "project").mkdir()
    (folder / "a.py").write_text("print('began')")
    other = f"--set=cluster.hosts.h2.variables.PYTHONPATH={old.parent}"
    outcome = private_lab.dlctl("train", "a.py", "--hosts=h1,h2", other, cwd=folder)
    assert (outcome.code, "began" in outcome.stdout) == (4, False)
    assert f"{torch.__version__} on h1; 2.4.1+cu121 on h2" in outcome.stderr


def test_hosts_are_asked_for_the_versions_that_dlctl_itself_needs():
    needs = {
        each.name: str(each.specifier) for each in map(Requirement, metadata.requires("dlctl"))
    }
    asked = {name: ">=" + ".".join(map(str, oldest)) for name, oldest in LIBRARIES.items()}
    assert asked == {name: needs[name.replace(".", "-")] for name in asked}
