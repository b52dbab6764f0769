"""Starts servers on loopback, and loads them with wrk."""

import contextlib
import json
import os
import random
import re
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support import command, wait_until
from tests.support.serving import ServeProcess
from tests.support.sshd import free_port

_ROW = random.Random(0).choices([n / 255 for n in range(256)], k=784)
_SCRIPT = """
wrk.method, wrk.body, wrk.headers["Content-Type"] = "POST", [=[%s]=], "application/json"
%s
function done(summary, latency)
  local errors = summary.errors
  print("figures", summary.requests, errors.status, summary.duration, latency:percentile(50),
    latency:percentile(99),
    errors.connect + errors.read + errors.write + errors.timeout)
end
"""


def body_of(rows):
    entry = {"name": "input_0", "shape": [rows, 784], "datatype": "FP32", "data": _ROW * rows}
    return json.dumps({"inputs": [entry]})


BODY = body_of(1)


class Load(NamedTuple):
    answered: int
    refused: int
    broken: int
    seconds: float
    median_ms: float
    p99_ms: float

    @property
    def per_second(self):
        return self.answered / self.seconds


def start_wrk(url, connections, seconds, folder, rate=None, body=BODY):
    """With a `rate`, each connection pauses for a random time, so that all send about that many."""
    pause = f"-math.log(1 - math.random()) * {1000 * connections / rate}" if rate else None
    delay = f"function delay() return math.floor({pause} + 0.5) end" if rate else ""
    (folder / "post.lua").write_text(_SCRIPT % (body, delay))
    flags = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s", "-s", folder / "post.lua"]
    return subprocess.Popen(["wrk", *flags, url], stdout=subprocess.PIPE, text=True)


def result_of(wrk):
    figures = re.search("figures(.*)", wrk.communicate()[0])[1].split()
    requests, refused, microseconds, median, p99, broken = map(float, figures)
    counts = int(requests - refused), int(refused), int(broken)
    return Load(*counts, microseconds / 1e6, median / 1e3, p99 / 1e3)


def trained(folder, kind):
    """Train the model `kind`, and return the project, in which the run has that name."""
    project = folder / "project"
    if not project.exists():
        shutil.copytree(Path(__file__).with_name("project"), project)
    flags = [f"--set=model.args.kind={kind}", f"--run-dir={kind}"]
    assert command.dlctl("train", "run.yaml", *flags, cwd=project).code == 0
    return project


def with_dlctl(project, kind, *flags, start=command.start):
    server = ServeProcess(
        start("serve", kind, "--port=0", "--threads=1", *flags, cwd=project), "mlp"
    )
    server.url = f"http://{server.address}{server.model}/infer"
    return server


@contextlib.contextmanager
def with_peer(project, kind, name, workers=1):
    """Start another serving framework, and yield its URL and its processes."""
    port = free_port()
    variables = {"KIND": kind, "PORT": port, "WORKERS": workers}
    variables |= {"MOSEC_ADDRESS": "127.0.0.1", "MOSEC_PORT": port, "MOSEC_LOG_LEVEL": "error"}
    process = psutil.Popen(
        [sys.executable, f"with_{name}.py"],
        cwd=project,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    url = f"http://127.0.0.1:{port}/infer"
    try:
        wait_until(lambda: _answers(url), what=name)
        yield url, [process, *process.children(recursive=True)]
    finally:
        for each in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.Error):
                each.kill()
        process.wait()


def _answers(url):
    request = urllib.request.Request(url, BODY.encode(), {"Content-Type": "application/json"})
    with contextlib.suppress(OSError):
        reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=5
        )
        return len(json.load(reply)["scores"]) == 10
    return False
