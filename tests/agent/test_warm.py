"""Tests when a warm parent may stand in for a new Python, with a small module as its library."""

import os
import sys

import pytest

from dlctl.agent.tasks.warm_client import WarmClient, end_all
from tests.support import ROOT, wait_until

pytestmark = pytest.mark.processes

LIBRARY = """
import os, pathlib, sys, time
VERSION, ZONE = {version!r}, time.tzname[0]
pathlib.Path(__file__).parent.parent.joinpath("importing").touch()
time.sleep({seconds})

def show():
    print(VERSION, ZONE, os.environ.get("LANGSMITH_URL"))

def wait():
    sys.stdin.read()
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "site").mkdir()
    yield tmp_path / "site/library.py"
    end_all()


def client_for(library, **forwarded):
    environment = {"PYTHONPATH": str(library.parent), "PYTHONDONTWRITEBYTECODE": "1", **forwarded}
    return WarmClient(
        sys.executable, "sys.path[0] = sys.argv[1]", ROOT, ["library"], environment, forwarded
    )


def printed(client):
    reader, writer = os.pipe()
    child = client.fork("library:show", [], [reader, writer, writer], keep_seconds=30)
    os.close(writer)
    with open(reader) as output:
        return child.wait(), output.read().split()


def test_a_library_that_changes_while_it_is_imported_is_imported_again(library, tmp_path):
    library.write_text(LIBRARY.format(version="old", seconds=1))
    (client := client_for(library)).keep(30)
    wait_until((tmp_path / "importing").exists)
    library.write_text(LIBRARY.format(version="new", seconds=0))
    assert printed(client)[1][0] == "new"


def test_only_variables_that_are_read_at_import_choose_the_parent(library):
    library.write_text(LIBRARY.format(version="1", seconds=0))
    assert printed(client_for(library, TZ="JST-9", LANGSMITH_URL="a")) == (0, ["1", "JST", "a"])
    assert client_for(library, TZ="JST-9").is_running
    assert not client_for(library, TZ="EST5").is_running


def test_a_parent_stops_forking_on_time_though_a_child_runs_on(library):
    library.write_text(LIBRARY.format(version="1", seconds=0))
    client, (reader, writer) = client_for(library), os.pipe()
    child = client.fork("library:wait", [], [reader, 1, 2], keep_seconds=2)
    wait_until(lambda: not client.is_running)
    assert child.poll() is None
    os.close(writer)
    assert child.wait(10) == 0
    os.close(reader)
