"""Tests the batcher against fake replicas that answer when the test tells them to."""

import asyncio
import functools
import random
import struct
import time

import pytest

from dlctl.errors import InferenceError, QueueFullError, UnavailableError
from dlctl.serving.batcher import Batcher
from dlctl.serving.errors import CudaContextError, error_reply
from dlctl.serving.replicas.base import Replica
from dlctl.serving.settings import InferenceSettings
from dlctl.serving.tensors import RawTensor

POISON = -1
"""A batch that holds this value fails."""
OUTPUT = {"type": "output", "structure": "0"}


def request(*values, width=1):
    data = struct.pack(f"{len(values) * width}i", *(v for v in values for _ in range(width)))
    return {"0": RawTensor("int32", (len(values), width), data)}


def values_in(tensors):
    [tensor] = tensors.values()
    return memoryview(bytes(tensor.data)).cast("i").tolist()[:: tensor.shape[1]]


class FakeReplica(Replica):
    """A fake replica that returns each batch unchanged, when the test calls `answer`."""

    def __init__(self, version=1):
        super().__init__(None, version, timeout=60)
        self.batches, self.pending = [], []
        self.on_reply({"type": "ready", "signature": None}, {})
        self.last_batch_seconds = 99

    def _send(self, inputs):
        self.batches.append(values_in(inputs))
        self.pending.append(inputs)

    def _stop(self):
        self.pending = []

    def answer(self, seconds=99):
        pending = self.pending and self.pending.pop(0)
        if pending and POISON in values_in(pending):
            self.on_reply(error_reply(InferenceError("poison")), {})
        elif pending:
            self.on_reply(OUTPUT, pending)
        self.last_batch_seconds = seconds


async def run_loop(*answering):
    """Let the event loop run, while the given replicas answer their batches."""
    for _ in range(60 if answering else 5):
        await asyncio.sleep(0)
        for replica in answering:
            replica.answer()


async def warm_up(batcher, replica):
    """Run one request of each shape, because the batcher merges only shapes that it has seen."""
    for width in (1, 2):
        batcher.submit(request(0, width=width))
    await run_loop(replica)
    replica.batches.clear()


def in_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


def batcher_with(count, **settings):
    batcher, replicas = (
        Batcher(InferenceSettings(**settings)),
        [FakeReplica() for _ in range(count)],
    )
    for replica in replicas:
        batcher.add(replica)
    return batcher, replicas


@in_loop
async def test_after_a_large_batch_a_free_replica_waits_briefly_for_as_many():
    batcher, [first, second] = batcher_with(2, batch_limit=4)
    await warm_up(batcher, first)
    await run_loop(first, second)
    batcher._last_large_batch = 4, time.perf_counter() + 60  # as if time stood still after one
    first.batches.clear(), second.batches.clear()
    for value in (1, 2, 3):
        batcher.submit(request(value))
        await run_loop()
    assert first.batches + second.batches == []
    batcher.submit(request(4))
    await run_loop()
    assert first.batches + second.batches == [[1, 2, 3, 4]]

    batcher._fill_timer.cancel()
    batcher._fill_timer, batcher._last_large_batch = None, (4, time.perf_counter())
    alone = batcher.submit(request(5))
    await asyncio.sleep(0.05)
    await run_loop(first, second)
    assert values_in(alone.result().tensors) == [5]


@in_loop
async def test_batches_are_grouped_by_shape_and_limited_in_rows():
    batcher, [replica] = batcher_with(1, batch_limit=4)
    await warm_up(batcher, replica)
    requests = [
        request(1, 2),
        request(3, width=2),
        request(4, 5, 6),
        request(7),
        request(8, width=2),
    ]
    results = [batcher.submit(each) for each in [*requests, request(*range(10, 19))]]
    await run_loop(replica)
    assert replica.batches == [[1, 2, 7, 18], [3, 8], [4, 5, 6], [10, 11, 12, 13], [14, 15, 16, 17]]
    assert values_in(results[-1].result().tensors) == list(range(10, 19))


@in_loop
async def test_fifo_takes_the_longest_free_and_round_robin_waits_for_its_turn():
    for balance, expected in ("fifo", [[0], [1, 2, 3]]), ("round-robin", [[0, 2], [1, 3]]):
        batcher, replicas = batcher_with(2, load_balance=balance, inference_mode="sequential")
        for number in range(4):
            batcher.submit(request(number))
        await run_loop(replicas[1])
        await run_loop(*replicas)
        assert [[value for [value] in each.batches] for each in replicas] == expected


@in_loop
async def test_a_full_queue_rejects_requests_and_cancelled_ones_make_room():
    batcher, [replica] = batcher_with(1, queue_limit=2, batch_limit=1)
    batcher.submit(request(0))
    await run_loop()
    large, _ = batcher.submit(request(1, 2, 3)), batcher.submit(request(4))
    with pytest.raises(QueueFullError):
        batcher.submit(request(5))
    large.cancel()
    await run_loop()
    batcher.submit(request(6))
    await run_loop(replica)
    assert (replica.batches, batcher.queue_length) == ([[0], [4], [6]], 0)


@in_loop
async def test_a_fast_replica_gets_one_full_batch_in_advance():
    batcher, [replica] = batcher_with(1, batch_limit=2)
    await warm_up(batcher, replica)
    replica.answer(seconds=0.01)
    for number, expected in enumerate([1, 1, 2, 2, 2]):
        batcher.submit(request(number))
        await run_loop()
        assert len(replica.pending) == expected


@in_loop
async def test_a_split_request_is_answered_by_one_version():
    batcher, [old] = batcher_with(1, batch_limit=1)
    split = batcher.submit(request(1, 2))
    await run_loop()
    batcher.retire(old)
    batcher.add(new := FakeReplica(version=2))
    await run_loop(old, new)
    assert (split.result().version, new.batches, old.ended.done()) == (2, [[2], [1]], True)


@pytest.mark.parametrize("shape_for", [lambda rows: (2, rows), lambda rows: (rows, rows)])
def test_outputs_that_only_look_like_rows_are_never_cut_up_or_joined(shape_for):
    async def scenario():
        batcher, [replica] = batcher_with(1, batch_limit=2)

        def send(inputs):
            shape = shape_for(inputs["0"].shape[0])
            replica.on_reply(OUTPUT, {"0": RawTensor("int8", shape, bytes(shape[0] * shape[1]))})

        replica._send = send
        results = await asyncio.gather(*(batcher.submit(request(n)) for n in range(6)))
        assert {each.tensors["0"].shape for each in results} == {shape_for(1)}
        with pytest.raises(InferenceError, match="cannot be joined"):
            await batcher.submit(request(1, 2, 3, 4))

    asyncio.run(scenario())


@in_loop
async def test_a_broken_cuda_context_is_not_blamed_on_the_next_batch(monkeypatch):
    monkeypatch.setattr("dlctl.serving.batcher.MAX_ATTEMPTS", 1)
    batcher, [replica] = batcher_with(1, batch_limit=1)
    replica.last_batch_seconds = 0
    bad, good = batcher.submit(request(POISON)), batcher.submit(request(1))
    await run_loop()
    assert replica.batches == [[POISON], [1]]
    replica.on_reply(error_reply(CudaContextError("assert")), {})
    batcher.add(new := FakeReplica())
    await run_loop(new)
    assert (type(bad.exception()), values_in(good.result().tensors)) == (CudaContextError, [1])
    assert (replica.ended.done(), new.batches) == (True, [[1]])


@in_loop
async def test_a_huge_request_takes_turns_with_others_and_has_one_version():
    batcher, [old] = batcher_with(1, batch_limit=1)
    huge, small = batcher.submit(request(*range(200))), batcher.submit(request(999))
    while len(old.batches) < 100:
        await run_loop(old)
    assert (small.done(), huge.done()) == (True, False)
    batcher.retire(old)
    batcher.add(new := FakeReplica(version=2))
    while not huge.done():
        await run_loop(old, new)
    assert values_in(huge.result().tensors) == list(range(200))
    assert sorted(new.batches) == [[n] for n in range(200)]


@in_loop
async def test_the_queue_timeout_spares_requests_that_have_begun():
    batcher, [replica] = batcher_with(1, batch_limit=1, queue_timeout=0.01)
    begun, late = batcher.submit(request(1, 2)), batcher.submit(request(3))
    with pytest.raises(UnavailableError, match="queue timeout"):
        await late
    await run_loop(replica)
    assert (values_in(begun.result().tensors), replica.batches) == ([1, 2], [[1], [2]])


@in_loop
async def test_closing_fails_every_pending_request():
    batcher, _ = batcher_with(1, batch_limit=1)
    results = [batcher.submit(request(1)), batcher.submit(request(2, 3))]
    await batcher.close(0.02)
    errors = await asyncio.gather(*results, return_exceptions=True)
    assert list(map(type, errors)) == [UnavailableError] * 2


@pytest.mark.parametrize("seed", range(30))
def test_under_random_faults_each_request_gets_its_own_rows_or_its_own_error(seed):
    async def scenario():
        rng = random.Random(seed)
        balance = rng.choice(["fifo", "round-robin"])
        batcher, replicas = batcher_with(3, batch_limit=5, queue_limit=999, load_balance=balance)
        requests, lost = [], []
        for step in range(300):
            values = [step * 100 + n for n in range(rng.choice([1, 1, 2, 7]))]
            values[0] = POISON if rng.random() < 0.05 else values[0]
            requests.append((values, batcher.submit(request(*values, width=rng.randint(1, 2)))))
            await run_loop()
            index = rng.randrange(3)
            if rng.random() < 0.05:
                lost += values_in(replicas[index].pending[0]) if replicas[index].pending else []
                replicas[index].close()
                replicas[index] = FakeReplica()
                batcher.add(replicas[index])
            replicas[index].answer(rng.choice([0, 99]))
        while not all(answer.done() for _, answer in requests):
            await run_loop(*replicas)
        for values, answer in requests:
            if POISON in values or max(map(lost.count, values)) >= 3:
                assert isinstance(answer.exception(), InferenceError)
            else:
                assert values_in(answer.result().tensors) == values
        assert max(len(batch) for replica in replicas for batch in replica.batches) <= 5
        assert batcher.queue_length == 0

    asyncio.run(scenario())
