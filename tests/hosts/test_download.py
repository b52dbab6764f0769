"""Downloads that run at the same time do not disturb each other."""

import hashlib
from concurrent.futures import Future

from dlctl.hosts.sync.transfer import RemoteFile, download

DATA = bytes(range(256)) * 4096


class Agent:
    """Answers reads of DATA, and calls `midway` once, after the first has been written."""

    host = "h1"

    def __init__(self, midway=lambda: None):
        self._midway, self._replies = midway, 0

    def call_async(self, call):
        reply = Future()
        reply.set_result(DATA[call.offset : call.offset + call.size])
        return reply

    def result(self, reply, action):
        self._replies += 1
        if self._replies == 2:
            self._midway()
        return reply.result()


def test_two_files_with_the_same_bytes(tmp_path):
    remote = RemoteFile("weights", len(DATA), hashlib.sha256(DATA).hexdigest())
    agent = Agent(midway=lambda: download(Agent(), remote, tmp_path / "best"))
    download(agent, remote, tmp_path / "last")
    assert {path.name: path.read_bytes() == DATA for path in tmp_path.iterdir()} == {
        "best": True,
        "last": True,
    }
