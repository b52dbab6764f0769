"""Every example is used once in an epoch, for any layout of workers and after any resize."""

import itertools
import random

from hypothesis import given
from hypothesis import strategies as st

from dlctl.data.datasets import DataSource
from dlctl.data.loader import BatchLoader
from dlctl.data.sampler import BatchLayout, add_spans, epoch_order, positions_outside
from dlctl.data.sources.prebatched import UnbatchedDataset
from dlctl.spec.run.data import DataSettings


@st.composite
def layouts(draw):
    workers = draw(st.integers(1, 7))
    weights = draw(st.none() | st.lists(st.floats(0.1, 9), min_size=workers, max_size=workers))
    return BatchLayout(workers, draw(st.integers(1, 6)), draw(st.integers(1, 3)), weights)


class Counting:
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))


class ShufflingItself(Counting):
    def __iter__(self):
        left = list(range(self.count))
        while left:
            yield left.pop(random.randrange(len(left)))


def prebatched(count):
    cuts = [0, *range(1, count, 7), count]
    items = [list(range(start, end)) for start, end in itertools.pairwise(cuts)]
    return UnbatchedDataset(items, list(map(len, items)), 0)


kinds = st.sampled_from([range, Counting, ShufflingItself, prebatched])
repartitions = st.sampled_from(["always", "on-resize", "never"])


def steps_of_all(dataset, layout, epoch=1, start=None, **settings):
    """Return, for each step, the StepBatches of every worker."""
    examples, data = (
        DataSource(dataset, list, False),
        DataSettings(prefetch=0, **settings),
    )
    loaders = [BatchLoader(examples, layout, rank, 3, data) for rank in range(layout.workers)]
    return list(zip(*(loader.steps(epoch, **start or {}) for loader in loaders), strict=True))


def examples_in(parts):
    return [number for part in parts for batch in part.batches for number in batch.data]


@given(layouts(), st.integers(0, 150), st.sampled_from([range, Counting]), st.booleans())
def test_each_step_covers_the_next_examples_once(layout, count, kind, drop_last):
    size = layout.workers * layout.batch_size * layout.accumulate
    expected = [list(range(start, min(start + size, count))) for start in range(0, count, size)]
    expected = [step for step in expected if len(step) == size or not drop_last]
    steps = steps_of_all(kind(count), layout, shuffle=False, drop_last=drop_last)
    assert [sorted(examples_in(step)) for step in steps] == expected
    assert layout.steps_in(count, drop_last) == len(expected)
    parts = [part for step in steps for part in step]
    assert layout.worker_steps_in(count, drop_last) == sum(bool(part.batches) for part in parts)
    for part in parts:
        assert layout.weights or len(part.batches) <= layout.accumulate
        assert all(1 <= b.examples == len(b.data) <= layout.batch_size for b in part.batches)


@given(layouts(), st.integers(1, 150), kinds, repartitions)
def test_every_example_is_used_once_an_epoch(layout, count, kind, repartition):
    parts = sum(steps_of_all(kind(count), layout, repartition=repartition), ())
    assert sorted(examples_in(parts)) == list(range(count))
    seeds = [batch.seed for part in parts for batch in part.batches]
    assert len(set(seeds)) == len(seeds)


@given(layouts(), layouts(), st.integers(1, 150), kinds, repartitions, st.integers(1, 9))
def test_other_workers_can_finish_an_epoch(before, after, count, kind, repartition, taken):
    begun = steps_of_all(kind(count), before, repartition=repartition)[:taken]
    start = {"position": begun[-1][0].end, "initial_layout": before}
    rest = steps_of_all(kind(count), after, start=start, repartition=repartition)
    assert sorted(examples_in(sum([*begun, *rest], ()))) == list(range(count))


@given(layouts(), layouts(), st.integers(1, 150), kinds, st.randoms())
def test_what_was_used_out_of_order_is_left_out(before, after, count, kind, rng):
    parts = [each for each in sum(steps_of_all(kind(count), before), ()) if rng.random() < 0.5]
    used = []
    for part in rng.sample(parts, len(parts)):
        add_spans(used, part.spans)
    assert all(a[1] < b[0] for a, b in itertools.pairwise(used))
    assert len(positions_outside(used, 0, count)) == count - len(examples_in(parts))
    rest = sum(steps_of_all(kind(count), after, start={"used": used}), ())
    assert sorted(examples_in([*parts, *rest])) == list(range(count))


@given(layouts(), st.integers(1, 150), st.sampled_from([range, prebatched]))
def test_without_repartition_each_worker_keeps_its_examples(layout, count, kind):
    def partitions(epoch):
        steps = steps_of_all(kind(count), layout, epoch, repartition="never")
        return [sorted(examples_in(worker_steps)) for worker_steps in zip(*steps, strict=True)]

    assert partitions(0) == partitions(1)


def test_a_fixed_partition_is_still_shuffled_and_always_repartitions():
    def first_partition(epoch, repartition):
        steps = steps_of_all(range(64), BatchLayout(2, 4), epoch, repartition=repartition)
        return examples_in(step[0] for step in steps)

    assert first_partition(0, "on-resize") != first_partition(1, "on-resize")
    assert sorted(first_partition(0, "always")) != sorted(first_partition(1, "always"))


def test_weights_set_each_workers_part_of_a_step():
    layout = BatchLayout(workers=2, batch_size=8, weights=[3, 1])
    assert list(layout.batch_slices(16, 0)) == [slice(0, 6), slice(6, 12)]
    assert list(layout.batch_slices(16, 1)) == [slice(12, 16)]


def test_a_short_step_has_no_batch_of_one_example():
    layout = BatchLayout(workers=4, batch_size=32)
    parts = [
        [(each.start, each.stop) for each in layout.batch_slices(33, rank)] for rank in range(4)
    ]
    assert parts == [[(0, 16)], [(16, 33)], [], []]


def test_each_epoch_has_its_own_order():
    assert epoch_order(50, 0, 0).tolist() != epoch_order(50, 0, 1).tolist()
