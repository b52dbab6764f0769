"""Fixtures that start real SSH servers on loopback."""

import shutil

import pytest

from tests.support.lab import Lab
from tests.support.sshd import JUMP, OPENSSH


@pytest.fixture(scope="module")
def ssh_lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("ssh"), hosts=["h1"]) as lab:
        if OPENSSH:
            lab.add_host("outer", settings=JUMP)
            lab.add_host("inner", settings=JUMP)
        with lab.config.open("a") as config:  # ssh's default key exchange takes 0.1 s of CPU
            config.write("Host *\n  KexAlgorithms curve25519-sha256@libssh.org\n")
        yield lab


@pytest.fixture
def server(ssh_lab):
    return ssh_lab.servers["h1"]


@pytest.fixture(autouse=True)
def ssh(ssh_lab, tmp_path, monkeypatch):
    """Return a copy of the launcher's ~/.ssh, which the test may change."""
    monkeypatch.setenv("HOME", str(tmp_path))
    return shutil.copytree(ssh_lab.home / ".ssh", tmp_path / ".ssh")


@pytest.fixture(params=["paramiko", "openssh"])
def transport(request):
    if not shutil.which("ssh"):
        pytest.skip("needs OpenSSH's client")
    return request.param
