"""This module starts SSH hosts for a test, and gives the launcher a home that trusts them."""

import contextlib
import os
import secrets
import sys
from pathlib import Path

import psutil

from tests.support import command
from tests.support.sshd import SshServer, make_key
from tests.support.terminal import Terminal

MARK = "DLCTL_TEST_LAB"


class Lab:
    """This is a set of sshd servers on loopback. Each has its own home folder."""

    def __init__(self, folder, hosts=("h1", "h2"), prefix=()):
        self.folder = folder
        self.home = folder / "launcher"
        self.config = self.home / ".ssh/config"
        self.known_hosts = self.home / ".ssh/known_hosts"
        self.user_key = make_key(self.home / ".ssh/id_ed25519")
        self.servers = {}
        self._mark = secrets.token_hex(8)
        self._prefix = prefix
        self.known_hosts.touch()
        self.config.touch(0o600)
        for name in hosts:
            self.add_host(name)

    def add_host(self, name, *, known=True, variables=None, **options):
        variables = {MARK: self._mark, **(variables or {})}
        server = SshServer(self.folder / name, self.user_key, variables, **options)
        self.servers[name] = server
        # The login shell's python3 then has the libraries too.
        (server.home / ".profile").write_text(f'PATH="{Path(sys.executable).parent}:$PATH"\n')
        self.add_alias(name, server.address, server.port)
        if known:
            self.trust(server.known_as, server.host_keys["ed25519"])
        return server

    def add_alias(self, name, address, port):
        with self.config.open("a") as config:
            config.write(f"Host {name}\n  HostName {address}\n  Port {port}\n")

    def configure(self, text):
        """Put these lines at the top of the launcher's ~/.ssh/config."""
        self.config.write_text(f"{text}\n{self.config.read_text()}")

    def trust(self, known_as, key):
        with self.known_hosts.open("a") as known_hosts:
            known_hosts.write(f"{known_as} {key}\n")

    def start(self, *arguments, cwd, env=None, **options):
        env = {"HOME": str(self.home), MARK: self._mark, **(env or {})}
        return command.start(*arguments, cwd=cwd, env=env, prefix=self._prefix, **options)

    def in_terminal(self, *arguments, cwd):
        env = os.environ | {"HOME": str(self.home), MARK: self._mark}
        return Terminal([*self._prefix, *command.DLCTL, *arguments], cwd, env)

    def dlctl(self, *arguments, **options):
        return command.finish(self.start(*arguments, **options))

    def processes(self):
        """Return the running processes that this lab's launchers and SSH logins started."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(MARK) == self._mark and process.pid != os.getpid():
                    found.append(process)
        return found

    def agent_folders(self):
        return list(self.folder.glob("*/home/.cache/dlctl/agents/*"))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for server in self.servers.values():
            server.stop()
