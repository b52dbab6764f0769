"""The batcher's rules, against replicas that answer when the test says so."""

import asyncio
import functools
import random
import struct

import pytest

from dlctl.errors import InferenceError, QueueFullError, UnavailableError
from dlctl.serving.batcher import Batcher
from dlctl.serving.errors import CudaContextError, error_reply
from dlctl.serving.replicas.base import Replica
from dlctl.serving.settings import InferenceSettings
from dlctl.serving.tensors import RawTensor

POISON = -1


def request(*values, width=1):
    data = struct.pack(f"{len(values) * width}i", *(v for v in values for _ in range(width)))
    return {"0": RawTensor("int32", (len(values), width), data)}


def values_in(tensors):
    [tensor] = tensors.values()
    return memoryview(bytes(tensor.data)).cast("i").tolist()[:: tensor.shape[1]]


class Echo(Replica):
    def __init__(self, version=1):
        super().__init__(None, version, timeout=60)
        self.batches, self.held = [], []
        self.on_reply({"signature": None}, {})
        self.last_batch_seconds = 99

    def _send(self, inputs):
        self.batches.append(values_in(inputs))
        self.held.append(inputs)

    def _end(self):
        self.held = []

    def answer(self, seconds=99):
        held = self.held and self.held.pop(0)
        if held and POISON in values_in(held):
            self.on_reply({"error": InferenceError("poison").to_record()}, {})
        elif held:
            self.on_reply({"form": "0"}, held)
        self.last_batch_seconds = seconds


async def settle(*answering):
    for _ in range(60 if answering else 5):
        await asyncio.sleep(0)
        for replica in answering:
            replica.answer()


async def show_shapes(batcher, replica):
    """Nothing is joined until one request of its shape has been answered."""
    for width in (1, 2):
        batcher.submit(request(0, width=width))
    await settle(replica)
    replica.batches.clear()


def in_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


def batcher_with(count, **settings):
    batcher, replicas = Batcher(InferenceSettings(**settings)), [Echo() for _ in range(count)]
    for replica in replicas:
        batcher.add(replica)
    return batcher, replicas


@in_loop
async def test_batches_are_grouped_by_shape_and_limited_in_rows():
    batcher, [replica] = batcher_with(1, batch_limit=4)
    await show_shapes(batcher, replica)
    asked = [request(1, 2), request(3, width=2), request(4, 5, 6), request(7), request(8, width=2)]
    answers = [batcher.submit(each) for each in [*asked, request(*range(10, 19))]]
    await settle(replica)
    assert replica.batches == [[1, 2, 7, 18], [3, 8], [4, 5, 6], [10, 11, 12, 13], [14, 15, 16, 17]]
    assert values_in(answers[-1].result().outputs) == list(range(10, 19))


@in_loop
async def test_fifo_takes_the_longest_free_and_round_robin_waits_for_its_turn():
    for balance, expected in ("fifo", [[0], [1, 2, 3]]), ("round-robin", [[0, 2], [1, 3]]):
        batcher, replicas = batcher_with(2, load_balance=balance, inference_mode="sequential")
        for number in range(4):
            batcher.submit(request(number))
        await settle(replicas[1])
        await settle(*replicas)
        assert [[value for [value] in each.batches] for each in replicas] == expected


@in_loop
async def test_a_full_queue_refuses_and_work_that_is_given_up_makes_room():
    batcher, [replica] = batcher_with(1, queue_limit=2, batch_limit=1)
    batcher.submit(request(0))
    await settle()
    large, _ = batcher.submit(request(1, 2, 3)), batcher.submit(request(4))
    with pytest.raises(QueueFullError):
        batcher.submit(request(5))
    large.cancel()
    await settle()
    batcher.submit(request(6))
    await settle(replica)
    assert (replica.batches, batcher.queue_length) == ([[0], [4], [6]], 0)


@in_loop
async def test_a_quick_replica_gets_one_full_batch_ahead():
    batcher, [replica] = batcher_with(1, batch_limit=2)
    await show_shapes(batcher, replica)
    replica.answer(seconds=0.01)
    for number, expected in enumerate([1, 1, 2, 2, 2]):
        batcher.submit(request(number))
        await settle()
        assert len(replica.held) == expected


@in_loop
async def test_a_split_request_is_answered_by_one_version():
    batcher, [old] = batcher_with(1, batch_limit=1)
    whole = batcher.submit(request(1, 2))
    await settle()
    batcher.retire(old)
    batcher.add(new := Echo(version=2))
    await settle(old, new)
    assert (whole.result().version, new.batches, old.ended.done()) == (2, [[2], [1]], True)


@pytest.mark.parametrize("shape_for", [lambda rows: (2, rows), lambda rows: (rows, rows)])
def test_outputs_that_only_look_like_rows_are_never_cut_up_or_joined(shape_for):
    async def play():
        batcher, [replica] = batcher_with(1, batch_limit=2)

        def send(inputs):
            shape = shape_for(inputs["0"].shape[0])
            replica.on_reply(
                {"form": "0"}, {"0": RawTensor("int8", shape, bytes(shape[0] * shape[1]))}
            )

        replica._send = send
        answers = await asyncio.gather(*(batcher.submit(request(n)) for n in range(6)))
        assert {each.outputs["0"].shape for each in answers} == {shape_for(1)}
        with pytest.raises(InferenceError, match="cannot be joined"):
            await batcher.submit(request(1, 2, 3, 4))

    asyncio.run(play())


@in_loop
async def test_a_broken_cuda_context_is_not_held_against_the_batch_that_waited_behind(monkeypatch):
    monkeypatch.setattr("dlctl.serving.batcher.ATTEMPTS", 1)
    batcher, [replica] = batcher_with(1, batch_limit=1)
    replica.last_batch_seconds = 0
    bad, good = batcher.submit(request(POISON)), batcher.submit(request(1))
    await settle()
    assert replica.batches == [[POISON], [1]]
    replica.on_reply(error_reply(CudaContextError("assert")), {})
    batcher.add(new := Echo())
    await settle(new)
    assert (type(bad.exception()), values_in(good.result().outputs)) == (CudaContextError, [1])
    assert (replica.ended.done(), new.batches) == (True, [[1]])


@in_loop
async def test_a_huge_request_takes_turns_with_others_and_has_one_version():
    batcher, [old] = batcher_with(1, batch_limit=1)
    huge, small = batcher.submit(request(*range(200))), batcher.submit(request(999))
    while len(old.batches) < 100:
        await settle(old)
    assert (small.done(), huge.done()) == (True, False)
    batcher.retire(old)
    batcher.add(new := Echo(version=2))
    while not huge.done():
        await settle(old, new)
    assert values_in(huge.result().outputs) == list(range(200))
    assert sorted(new.batches) == [[n] for n in range(200)]


@in_loop
async def test_the_queue_timeout_spares_requests_that_have_begun():
    batcher, [replica] = batcher_with(1, batch_limit=1, queue_timeout=0.01)
    begun, late = batcher.submit(request(1, 2)), batcher.submit(request(3))
    with pytest.raises(UnavailableError, match="queue timeout"):
        await late
    await settle(replica)
    assert (values_in(begun.result().outputs), replica.batches) == ([1, 2], [[1], [2]])


@in_loop
async def test_closing_answers_everyone():
    batcher, _ = batcher_with(1, batch_limit=1)
    answers = [batcher.submit(request(1)), batcher.submit(request(2, 3))]
    await batcher.close(0.02)
    errors = await asyncio.gather(*answers, return_exceptions=True)
    assert list(map(type, errors)) == [UnavailableError] * 2


@pytest.mark.parametrize("seed", range(30))
def test_under_random_faults_each_request_gets_its_own_rows_or_its_own_error(seed):
    async def play():
        dice = random.Random(seed)
        balance = dice.choice(["fifo", "round-robin"])
        batcher, replicas = batcher_with(3, batch_limit=5, queue_limit=999, load_balance=balance)
        asked, lost = [], []
        for turn in range(300):
            values = [turn * 100 + n for n in range(dice.choice([1, 1, 2, 7]))]
            values[0] = POISON if dice.random() < 0.05 else values[0]
            asked.append((values, batcher.submit(request(*values, width=dice.randint(1, 2)))))
            await settle()
            place = dice.randrange(3)
            if dice.random() < 0.05:
                lost += values_in(replicas[place].held[0]) if replicas[place].held else []
                replicas[place].close()
                replicas[place] = Echo()
                batcher.add(replicas[place])
            replicas[place].answer(dice.choice([0, 99]))
        while not all(answer.done() for _, answer in asked):
            await settle(*replicas)
        for values, answer in asked:
            if POISON in values or max(map(lost.count, values)) >= 3:
                assert isinstance(answer.exception(), InferenceError)
            else:
                assert values_in(answer.result().outputs) == values
        assert max(len(batch) for replica in replicas for batch in replica.batches) <= 5
        assert batcher.queue_length == 0

    asyncio.run(play())
