"""The parameter server's decisions, with simulated workers that act in any instruction."""

from hypothesis import given
from hypothesis import strategies as st

from dlctl.spec.run.strategy import StrategySettings
from dlctl.training.strategies.parameter_server.messages import Request
from dlctl.training.strategies.parameter_server.sequencer import Sequencer


def simulate(batches, every, rng, **settings):
    """Run workers with these numbers of batches, and a sync point every `every` steps.

    Yield each instruction with the step, the last requests, and each active worker's step count.
    """
    sequencer = Sequencer(len(batches), StrategySettings(kind="parameter-server", **settings))
    left, taken, at_barrier = list(batches), [0] * len(batches), set()
    ready = {worker: Request(worker, "join") for worker in range(len(batches))}
    requests, until = {}, every
    while not sequencer.is_finished:
        assert ready, "every worker waits"
        request = requests[worker] = ready.pop(worker := rng.choice(sorted(ready)))
        if request.kind == "barrier":
            at_barrier.add(worker)
        for instruction in sequencer.on_request(request):
            if instruction.action == "apply":
                for each in instruction.workers:
                    taken[each] += 1
            yield (
                instruction,
                sequencer.step,
                requests,
                {w: taken[w] for w in requests if w not in at_barrier},
            )
            assert sequencer.step <= until
            if instruction.action != "reply":
                continue
            [worker] = instruction.workers
            kind = requests[worker].kind
            if kind == "barrier" and at_barrier:
                at_barrier, until = set(), sequencer.step + every
                taken = [0] * len(batches) if any(r.empty for r in requests.values()) else taken
            if kind in ("join", "barrier"):
                ready[worker] = Request(
                    worker, "leave" if instruction.epoch_is_complete else "begin", until=until
                )
            elif instruction.may_step and left[worker]:
                left[worker] -= 1
                ready[worker] = Request(worker, "push", sequencer.step)
            elif kind != "leave":
                ready[worker] = Request(worker, "barrier", empty=instruction.may_step)
    assert not any(left)


batches = st.lists(st.integers(0, 12), min_size=1, max_size=6)


@given(batches, st.integers(1, 20), st.none() | st.integers(0, 3), st.randoms())
def test_async_applies_every_gradient_within_the_bound(batches, every, bound, rng):
    applied = 0
    for instruction, _, _, taken in simulate(batches, every, rng, max_staleness=bound):
        applied += instruction.action == "apply"
        if instruction.may_step and bound is not None:
            assert taken[instruction.workers[0]] - min(taken.values()) <= bound
    assert applied == sum(batches)


@given(batches, st.integers(1, 20), st.integers(0, 5), st.randoms())
def test_sync_applies_only_fresh_gradients(batches, every, backups, rng):
    backups, applied = min(backups, len(batches) - 1), 0
    for instruction, step, requests, taken in simulate(
        batches, every, rng, mode="sync", backup_workers=backups
    ):
        if instruction.action == "apply":
            applied += len(instruction.workers)
            assert {requests[worker].step for worker in instruction.workers} == {step - 1}
            assert len(instruction.workers) in (len(batches) - backups, len(taken))
    assert backups or applied == sum(batches)
