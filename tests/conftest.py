import contextlib
import os
import shutil
import sys

import pytest
import torch
from hypothesis import settings

from dlctl.spec.run.sharding import OLDEST_TORCH_FOR_SHARDING
from dlctl.torch_compat import RELEASE
from tests.support import PROJECT
from tests.support.lab import Lab
from tests.support.local_cluster import LocalCluster

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--no-processes", action="store_true", help="fail a test that starts one")


def pytest_collection_finish(session):
    def refuse_process(event, arguments):
        is_start = event in ("subprocess.Popen", "os.fork", "os.posix_spawn")
        if is_start and "PYTEST_CURRENT_TEST" in os.environ:
            pytest.fail(f"mark this test `processes`, as it starts one: {arguments[:2]}")

    if session.config.getoption("--no-processes"):
        sys.addaudithook(refuse_process)


def pytest_itemcollected(item):
    if {"lab", "local_cluster", "ddp_cluster", "either_cluster", "two_hosts"} & set(
        item.fixturenames
    ):
        item.add_marker("processes")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("sharding") and RELEASE < OLDEST_TORCH_FOR_SHARDING:
        pytest.skip("this torch is too old for sharding")


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """Keep tests away from the user's ~/.cache, SSH agent and CI variables."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    for name in ("DLCTL_DATA_DIR", "SSH_AUTH_SOCK", "GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY"):
        os.environ.pop(name, None)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each launch would compile dlctl anew
    os.environ["GOMP_SPINCOUNT"] = "0"  # idle threads would spin on cores that other tests need


@pytest.fixture
def project(tmp_path):
    """Return a copy of support/project, which the test may change."""
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(PROJECT, tmp_path / "project", ignore=ignore)


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    """Start two SSH hosts on loopback, h1 and h2."""
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.fixture(scope="session")
def local_cluster(tmp_path_factory, isolated_environment):
    with LocalCluster(tmp_path_factory.mktemp("local_cluster")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def two_hosts(tmp_path_factory, isolated_environment):
    """Return a cluster like `local_cluster`, but of the SSH hosts h1 and h2."""
    folder = tmp_path_factory.mktemp("two_hosts")
    with Lab(folder / "lab") as lab, contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HOME", str(lab.home))
            cluster = stack.enter_context(LocalCluster(folder, lab.servers))
        yield cluster


@pytest.fixture(scope="session")
def ddp_cluster(tmp_path_factory, isolated_environment):
    """Return a cluster like `local_cluster`, on which even a small model is wrapped in DDP."""
    with LocalCluster(tmp_path_factory.mktemp("ddp"), preload=["tests.support.always_ddp"]) as each:
        yield each


@pytest.fixture(params=["local_cluster", "ddp_cluster"], ids=["one buffer", "DDP"])
def either_cluster(request):
    return request.getfixturevalue(request.param)
