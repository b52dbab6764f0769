"""A script's stall is blamed on the rank that the others wait for."""

import pytest

from dlctl.launch.supervisor.failure_detector import FailureDetector
from dlctl.launch.supervisor.membership import TaskSlot
from dlctl.launch.supervisor.script_stalls import find_stall
from dlctl.spec.run.recovery import RecoverySettings

HOSTS = ["h0", "h1", "h2"]


def beat(waits_in=None, count=5, still=20, step=3, groups=None, **others):
    script = {"waits_in": waits_in, "collectives": {"0": count, **(groups or {})}, "unmoved": still}
    script["since_step"] = still if step else None
    fields = {"role": "worker", "waited": 0, "frozen": 0, "mute": 0, "still": still, "step": step}
    return fields | {"script": script | others.pop("script", {})} | others


def by_task(*beats):
    return {f"worker:{rank}": each for rank, each in enumerate(beats)}


def detector(**settings):
    slots = {f"worker:{n}": TaskSlot(host, "worker", True) for n, host in enumerate(HOSTS)}
    return FailureDetector(slots, RecoverySettings(**settings), True, 1.0)


@pytest.mark.parametrize(
    ("beats", "kind", "rank"),
    [
        ([beat("all_reduce", 6), beat(), beat("all_reduce", 6)], "own code", 1),
        ([beat(count=6), beat(count=6), beat()], "own code", 2),  # torch with no flight recorder
        ([beat("barrier", 6), beat(count=6), beat()], "own code", 2),
        (
            [beat("barrier", 6), beat("all_reduce", groups={"1": 2}), beat(groups={"1": 1})],
            "own code",
            2,
        ),
        ([beat("all_reduce"), beat("barrier"), beat("all_reduce")], "mismatch", 1),
        ([beat("all_reduce", 6), beat("all_reduce", 6), beat("all_reduce")], "mismatch", 2),
        ([beat("all_reduce")] * 3, "network", 0),
        ([beat(), beat(still=30), beat()], "no steps", 1),
    ],
)
def test_each_kind_of_stall_names_its_rank(beats, kind, rank):
    stall = find_stall(by_task(*beats), [])
    assert (stall.kind, stall.task, stall.seconds) == (kind, f"worker:{rank}", 20)


@pytest.mark.parametrize(
    "beats",
    [
        [beat("barrier", 6), beat(still=0.1)],  # one rank trains alone
        [beat(step=0), beat(step=0)],  # all are preparing their data
        [beat("barrier", 6), beat(frozen=3)],
        [beat("barrier", waited=3), beat("barrier")],  # the next host does not answer
        [beat("barrier"), {"frozen": 0, "waited": 0}],  # the watcher is off or has failed
    ],
)
def test_what_is_no_stall(beats):
    assert find_stall(by_task(*beats), []) is None


def test_a_wait_counts_from_when_it_began_and_not_from_the_last_step():
    waiting = beat("init_process_group", still=900, step=0, script={"unmoved": 2})
    assert find_stall(by_task(waiting, beat(still=900, step=0)), []).seconds == 2


def test_by_default_a_stall_is_warned_of_ever_less_often_and_is_never_a_fault():
    watched, warnings = detector(), []
    for seconds in range(1, 5000):
        watched.heartbeats = by_task(
            *(beat(call, still=seconds) for call in ("gather", None, "gather"))
        )
        assert watched.check(HOSTS, [], seconds) is None
        if warning := watched.new_stall_warning():
            warnings.append((seconds, warning.task, warning.host))
    assert warnings == [(seconds, "worker:1", "h1") for seconds in (15, 60, 240, 960, 3840)]


def test_with_a_hang_timeout_it_is_a_fault():
    watched = detector(hang_timeout="30s")
    watched.heartbeats = by_task(*(beat(call, still=29) for call in ("gather", "gather", None)))
    assert watched.check(HOSTS, [], 0) is None
    watched.heartbeats = by_task(*(beat(call, still=30) for call in ("gather", "gather", None)))
    assert watched.check(HOSTS, [], 1).error.message == (
        "worker:2 on h2 is in its own code, and has kept worker:0 and worker:1 waiting in gather "
        "for 30s"
    )


@pytest.mark.parametrize(
    ("is_timeout", "later", "blamed"), [(True, 1, "worker:2"), (False, 1, None), (True, 99, None)]
)
def test_only_a_timeout_is_blamed_on_a_recent_stall(is_timeout, later, blamed):
    watched = detector()
    watched.heartbeats = by_task(beat("gather"), beat("gather"), beat())
    watched.check(HOSTS, [], 0)
    error = {"kind": "TrainingError", "exit_code": 1, "message": "lost", "hints": [], "others": []}
    error |= {"task": None, "host": None, "traceback": None}
    event = {
        "type": "failure",
        "task": "worker:0",
        "echo": True,
        "place": "in a.py",
        "error": error,
    }
    fault = watched.on_event(event | {"is_timeout": is_timeout}, later)
    assert (fault and fault.error.task) == blamed
