"""The parameter server's decisions, with simulated workers that act in any order."""

from hypothesis import given
from hypothesis import strategies as st

from dlctl.spec.run.strategy import StrategySettings
from dlctl.training.strategies.parameter_server.sequencer import Request, Sequencer


def simulate(batches, every, chance, **settings):
    """Each worker has so many batches. Yields each order, with who is at work and how far."""
    sequencer = Sequencer(len(batches), StrategySettings(kind="parameter-server", **settings))
    left, taken, resting = list(batches), [0] * len(batches), set()
    ready = {worker: Request(worker, "join") for worker in range(len(batches))}
    asked, until = {}, every
    while not sequencer.is_over:
        assert ready, "every worker waits"
        request = asked[worker] = ready.pop(worker := chance.choice(sorted(ready)))
        if request.kind == "rest":
            resting.add(worker)
        for order in sequencer.on_request(request):
            if order.action == "apply":
                for each in order.workers:
                    taken[each] += 1
            yield order, sequencer.step, asked, {w: taken[w] for w in asked if w not in resting}
            assert sequencer.step <= until
            if order.action != "reply":
                continue
            [worker] = order.workers
            kind = asked[worker].kind
            if kind == "rest" and resting:
                resting, until = set(), sequencer.step + every
                taken = [0] * len(batches) if any(r.empty for r in asked.values()) else taken
            if kind in ("join", "rest"):
                ready[worker] = Request(worker, "leave" if order.through else "begin", until=until)
            elif order.go and left[worker]:
                left[worker] -= 1
                ready[worker] = Request(worker, "push", sequencer.step)
            elif kind != "leave":
                ready[worker] = Request(worker, "rest", empty=order.go)
    assert not any(left)


batches = st.lists(st.integers(0, 12), min_size=1, max_size=6)


@given(batches, st.integers(1, 20), st.none() | st.integers(0, 3), st.randoms())
def test_async_applies_every_gradient_within_the_bound(batches, every, bound, chance):
    applied = 0
    for order, _, _, taken in simulate(batches, every, chance, max_staleness=bound):
        applied += order.action == "apply"
        if order.go and bound is not None:
            assert taken[order.workers[0]] - min(taken.values()) <= bound
    assert applied == sum(batches)


@given(batches, st.integers(1, 20), st.integers(0, 5), st.randoms())
def test_sync_applies_only_fresh_gradients(batches, every, backups, chance):
    backups, applied = min(backups, len(batches) - 1), 0
    for order, step, asked, taken in simulate(
        batches, every, chance, mode="sync", backup_workers=backups
    ):
        if order.action == "apply":
            applied += len(order.workers)
            assert {asked[worker].step for worker in order.workers} == {step - 1}
            assert len(order.workers) in (len(batches) - backups, len(taken))
    assert backups or applied == sum(batches)
