"""This module starts two SSH hosts with stand-in GPUs, which one or two Unix users share."""

import json
import os
import pwd
import shutil

import pytest

from tests.support.gpu_hosts import A100, GpuHost, write_nvidia_smi
from tests.support.lab import Lab

# This holds its GPU until the file `end` is there, and fails if another task has that GPU too.
SCRIPT = """
import fcntl, os, pathlib, sys, time
shared, name, end = pathlib.Path(sys.argv[1]), sys.argv[2], sys.argv[3]
host, visible = os.environ["DLCTL_HOST"][:2], os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
gpu = visible.split(",")[int(os.environ["LOCAL_RANK"])]
lock = open(shared / f"{host}-{gpu}")
try:
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
except BlockingIOError:
    gpu = "SHARED"
with open(shared / "starts", "a") as starts:
    print(name, host, gpu, os.getuid(), file=starts)
time.sleep(0.5)
while not os.path.exists(end):
    time.sleep(0.05)
"""


class SharedHosts(Lab):
    """This is h1 and h2, with two GPUs each. Each of `users` has its own logins to both."""

    def __init__(self, folder, users=(None,)):
        if any(users) and (os.geteuid() or not shutil.which("setpriv")):
            pytest.skip("other users need root and setpriv")
        super().__init__(folder, hosts=[])
        build = {"torch": "2.13.0+cu130", "cuda": "13.0"}
        self.machines = {
            name: GpuHost(folder / f"{name}-gpus", [A100] * 2, **build) for name in ("h1", "h2")
        }
        self.project, self.shared = folder / "project", folder / "shared"
        for each in (self.project, self.shared):
            each.mkdir()
        (self.project / "a.py").write_text(SCRIPT)
        for name in ("starts", "h1-0", "h1-1", "h2-0", "h2-1"):
            (self.shared / name).touch()
            (self.shared / name).chmod(0o666)
        for user in users:
            self._add_logins(user)

    def train(self, name, *flags, user=None, is_held=False):
        """Start a run. With `is_held`, it keeps its GPUs until `release(name)`."""
        end = self.shared / (f"end-{name}" if is_held else "starts")
        arguments = ["train", "a.py", f"--cluster={self.spec(user)}", f"--run-dir=runs/{name}"]
        arguments += ["--json", "--set=recovery.host_timeout=60s", *flags]
        return self.start(*arguments, "--", self.shared, name, end, cwd=self.project)

    def run(self, *arguments):
        return self.dlctl(*arguments, cwd=self.project)

    def release(self, name):
        (self.shared / f"end-{name}").touch()

    def starts(self):
        return [tuple(line.split()) for line in (self.shared / "starts").read_text().splitlines()]

    def set_cards(self, host, cards):
        write_nvidia_smi(self.machines[host].bin, cards, uuids=self.machines[host].uuids)

    def spec(self, user=None):
        return self.folder / f"cluster-{user}.json"

    def _add_logins(self, user):
        hosts = {}
        for machine_name, machine in self.machines.items():
            name, settings = f"{machine_name}-{user}" if user else machine_name, []
            if user:  # It may read the interpreter under root's home, but can change nothing more.
                uid, caps = pwd.getpwnam(user).pw_uid, "+dac_read_search"
                become = f"setpriv --reuid={uid} --regid={uid} --clear-groups"
                become += f" --inh-caps={caps} --ambient-caps={caps}"
                settings = [f'ForceCommand {become} /bin/sh -c "$SSH_ORIGINAL_COMMAND"']
            server = self.add_host(name, settings=settings)
            if user:
                shutil.chown(server.home, user)
                (machine.bin / "calls").touch()
                (machine.bin / "calls").chmod(0o666)
            hosts[name] = {"python": str(machine.python), "variables": {"PATH": str(machine.bin)}}
        self.spec(user).write_text(json.dumps({"jobs": {"worker": list(hosts)}, "hosts": hosts}))
