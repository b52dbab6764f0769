"""Tests of the spool on a full disk."""

import json
from pathlib import Path

import pytest

from dlctl.agent.spool import Spool


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_drops_output_and_keeps_failures():
    spool, data = Spool(Path("/dev/full")), b""
    for _ in range(200):
        spool.append({"type": "output", "text": "x" * 100_000})
    spool.append({"type": "failure"})
    while part := spool.read(len(data)):
        data += part
    *_, notice, failure = map(json.loads, data.splitlines())
    assert len(data) < 5_000_000
    assert ("disk is full" in notice["text"], failure) == (True, {"type": "failure"})
