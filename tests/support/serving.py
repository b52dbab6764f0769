"""This module starts `dlctl serve`, and sends it plain HTTP requests."""

import contextlib
import http.client
import json
import re
import shutil
import subprocess
import threading
from urllib.parse import quote

import torch
from safetensors.torch import load_file

from tests.support import PROJECT, command, wait_until
from tests.support.project import served

QUICK = ["--port=0", "--no-memory-check"]


def run_folder(local_cluster, place, settings):
    """Write a run folder as if it had been trained elsewhere and copied here."""
    trained = local_cluster.train(1, settings)
    assert trained.error is None
    folder = shutil.copytree(trained.folder.path, place / "copied run")
    shutil.copytree(PROJECT, folder / "code", ignore=shutil.ignore_patterns("__pycache__"))
    return folder


def serve(folder, *flags, env=None):
    return ServeProcess(command.start("serve", folder, *flags, cwd=folder.parent, env=env))


def model_in(folder, build):
    model = build().eval().requires_grad_(False)
    model.load_state_dict(load_file(folder / "model.safetensors"))
    return model


class ServeProcess:
    """This is a running `dlctl serve` process."""

    def __init__(self, process, name="test", wait=True):
        self.process, self.said = process, ""
        self.model = f"/v2/models/{quote(name)}"
        self._readers = [
            threading.Thread(target=self._read, args=[stream], daemon=True)
            for stream in (process.stdout, process.stderr)
        ]
        for reader in self._readers:
            reader.start()
        if wait:
            self.wait_until_serving()

    def wait_until_serving(self):
        try:
            wait_until(lambda: "curl" in self.said or self.process.poll() is not None, 180)
        except AssertionError:
            self.process.terminate()
            raise
        assert self.process.poll() is None, self.said
        self.address = re.search(r"at http://(\S+)", self.said)[1]

    def _read(self, stream):
        for line in stream:
            self.said += line

    def send(self, path, body=None, **headers):
        """Send a request, and return the connection without reading the reply."""
        connection = http.client.HTTPConnection(self.address, timeout=60)
        body = json.dumps(body) if isinstance(body, dict | list) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection

    def ask(self, path, body=None, **headers):
        return reply_on(self.send(path, body, **headers))

    def infer(self, rows, **headers):
        return self.ask(f"{self.model}/infer", request_of(rows), **headers)

    def metric(self, name, **headers):
        text = self.ask("/metrics", **headers).body.decode()
        found = re.search(rf"(?m)^{re.escape(name)} (\S+)", text)
        return float(found[1]) if found else 0

    def wait_for_queue(self, length, **headers):
        wait_until(lambda: self.metric("dlctl_queue_requests", **headers) == length)

    @contextlib.contextmanager
    def occupied(self, rows=served.rows, **headers):
        """Hold the replica of a `Moody` model in a request, which must succeed after the block."""
        self.infer(rows(served.SLOW), **headers)  # A fast replica would get a batch in advance.
        order, file = served.new_hold()
        busy = self.send(f"{self.model}/infer", request_of(rows(order)), **headers)
        try:
            wait_until(file.exists)
            yield
        finally:
            file.unlink(missing_ok=True)
        assert reply_on(busy).status == 200

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.terminate()
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            raise
        for reader in self._readers:
            reader.join(5)
        assert "Traceback" not in self.said and "never retrieved" not in self.said, self.said


class Reply:
    def __init__(self, response):
        self.status, self.headers, self.body = response.status, response.headers, response.read()

    @property
    def json(self):
        return json.loads(self.body)

    def __getitem__(self, name):
        assert self.status == 200, self.body
        [entry] = [each for each in self.json["outputs"] if each["name"] == name]
        return torch.tensor(entry["data"]).view(entry["shape"])


def reply_on(connection):
    try:
        return Reply(connection.getresponse())
    finally:
        connection.close()


def request_of(rows, **changes):
    entry = {"name": "input_0", "datatype": "FP32", "shape": [*rows.shape], "data": rows.tolist()}
    return {"inputs": [entry | changes]}
