"""This module starts a real SSH server with throw-away keys: OpenSSH's, or else asyncssh's."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from tests.support import wait_until

OPENSSH = None if os.environ.get("DLCTL_TEST_ASYNCSSH") else shutil.which("sshd", path="/usr/sbin")
JUMP = ["LogLevel DEBUG1"]
KINDS = {
    "ed25519": ed25519.Ed25519PrivateKey.generate,
    "ecdsa": lambda: ec.generate_private_key(ec.SECP256R1()),
    "rsa": lambda: rsa.generate_private_key(65537, 2048),
}


def make_key(path, kind="ed25519", passphrase=None):
    """Write a key pair, and return the public key."""
    key = KINDS[kind]()
    locking = serialization.NoEncryption()
    if passphrase:
        locking = serialization.BestAvailableEncryption(passphrase.encode())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600)
    path.write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, locking)
    )
    public = key.public_key().public_bytes(
        serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    )
    Path(f"{path}.pub").write_bytes(public)
    return public.decode()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class SshServer:
    """This is one sshd. Its logins get `home` as their home, and `variables` in their environment.

    `settings` are extra lines for sshd_config.
    """

    def __init__(self, folder, user_key, variables, address="127.0.0.1", prefix=(), settings=()):
        self.home = folder / "home"
        self.home.mkdir(parents=True)
        self.address, self.port = address, free_port()
        key_files = {kind: folder / f"host_{kind}" for kind in KINDS}
        if settings and not OPENSSH:
            pytest.skip("needs OpenSSH's server")
        self.host_keys = {kind: make_key(path, kind) for kind, path in key_files.items()}
        self.authorized_keys = folder / "authorized_keys"
        self.authorized_keys.write_text(f"{user_key}\n")
        variables = {"HOME": str(self.home), **variables}
        self._log = folder / "log"
        if OPENSSH:
            command = self._openssh(folder, key_files.values(), variables, settings)
        else:
            order = [address, self.port, [*key_files.values()], self.authorized_keys, variables]
            script = Path(__file__).with_name("asyncssh_server.py")
            command = [sys.executable, script, json.dumps(order, default=str)]
        self._command = [*prefix, *command]
        self.start()

    def start(self):
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(self._command, stderr=log, env={})
        wait_until(self._is_listening, what="the SSH server to listen")

    @property
    def known_as(self):
        return f"[{self.address}]:{self.port}"

    @property
    def logins(self):
        return self._log.read_text().count("Accepted publickey")

    @property
    def tunnels(self):
        """Report the forwarded connections of a server that has JUMP among its settings."""
        return self._log.read_text().count("server_request_direct_tcpip")

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _is_listening(self):
        assert self.process.poll() is None, self._log.read_text()
        return "Server listening" in self._log.read_text()

    def _openssh(self, folder, key_files, variables, settings):
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        lines = [
            *settings,
            f"ListenAddress {self.address}:{self.port}",
            *(f'HostKey "{path}"' for path in key_files),
            f'AuthorizedKeysFile "{self.authorized_keys}"',
            "SetEnv " + " ".join(f'"{name}={value}"' for name, value in variables.items()),
            "PasswordAuthentication no",
            "KbdInteractiveAuthentication no",
            "StrictModes no",
            "PidFile none",
            # Without PAM, sshd turns away a root whose password is locked.
            f"UsePAM {'yes' if os.geteuid() == 0 else 'no'}",
        ]
        (folder / "sshd_config").write_text("\n".join(lines))
        return [OPENSSH, "-D", "-e", "-f", folder / "sshd_config"]
