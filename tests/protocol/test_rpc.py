"""Tests of the calls to an agent: their form on the wire, and their handlers."""

import pytest

from dlctl.agent import rpc_handlers, script_handlers
from dlctl.protocol import rpc, script_rpc

# The agents of older releases know only these methods and keys, so none may change.
FROZEN_CALLS = {
    "begin_work": "paths attempt",
    "check_out": "tree destination read_only",
    "check_part": "checkpoint part",
    "claim_gpus": "devices skips_queue",
    "gpu_usage": "variables",
    "post_claim": "claim uuids",
    "clean": "spared unfetched",
    "clock": "wall",
    "close_beacon": "",
    "discard": "folder",
    "dismiss": "agents",
    "forget": "agents",
    "inherit": "agents seconds",
    "install": "order pip variables for_supervisor",
    "install_progress": "",
    "kill_tasks": "up_to names",
    "label_part": "checkpoint part label",
    "find_copy": "source",
    "list_event_files": "paths",
    "receive_copies": "source address key",
    "send_copies": "paths peer key",
    "run_command": "command stdin variables",
    "list_snapshot": "paths generation lost",
    "lacking_outputs": "wanted removed",
    "list_checkpoints": "",
    "list_files": "folder",
    "list_written": "paths most_bytes generation",
    "measure_link": "beacon seconds",
    "open_beacon": "address token",
    "open_workplace": "work_name is_copy",
    "probe": "libraries variables hidden logs_in",
    "reach": "beacons seconds",
    "read_chunk": "path offset size",
    "receive_outputs": "pack contents",
    "release_gpus": "devices",
    "release_ports": "tasks",
    "remove_checkpoints": "names",
    "replace_outputs": "paths wanted removed keep_own attempt",
    "reserve_port": "task address port",
    "shelve": "tree",
    "stand_by": "host address run_file library seconds",
    "journal_status": "",
    "write_journal_head": "head sync",
    "stack_of": "task",
    "start_task": "task generation entry order variables gpus",
    "tell_tasks": "word up_to",
    "unpack": "pack contents",
    "warm_up": "library modules variables warm",
    "list_warm": "",
    "end_warm": "",
    "write_chunk": "path offset",
}


def test_calls_keep_their_methods_and_keys_on_the_wire():
    found = {}
    for kind in rpc.Call.__subclasses__():
        fields = {name: name.encode() for name in kind.__annotations__}
        arguments, blob = kind(**fields).to_wire()
        received = rpc.Call.from_wire(kind.method, arguments, blob)
        assert (type(received), vars(received)) == (kind, fields)
        found[kind.method] = " ".join(arguments)
    assert found == FROZEN_CALLS


def test_every_call_has_a_handler():
    assert set(rpc.HANDLERS) == set(rpc.Call.__subclasses__())
    for kind, handler in rpc.HANDLERS.items():
        is_for_script = kind.__module__ == script_rpc.__name__
        owner = script_handlers.ScriptHandlers if is_for_script else rpc_handlers.RpcHandlers
        assert handler in vars(owner).values()


def test_an_unknown_call_is_refused():
    with pytest.raises(ValueError, match="no call named close"):
        rpc.Call.from_wire("close", {}, b"")
