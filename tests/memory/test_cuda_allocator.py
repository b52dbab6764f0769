"""These tests check the simulated CUDA allocator against sizes that follow from torch's rules."""

import pytest
from torch import nn

from dlctl.memory.accounting import CUBLAS_WORKSPACE_BYTES, CUDA_CONTEXT_BYTES
from dlctl.memory.cuda.allocator import CachingAllocator, OutOfMemory, reserved_bytes
from tests.memory.reports import report_of

MIB = 1 << 20


def test_the_allocator_rounds_splits_and_merges():
    allocator = CachingAllocator()
    for _ in range(4096):
        allocator.allocate(1)
    assert allocator.reserved_bytes == 2 * MIB  # 4,096 × 512
    blocks = [allocator.allocate(6 * MIB) for _ in range(3)]
    assert allocator.reserved_bytes == 22 * MIB
    for block in (blocks[0], blocks[2], blocks[1]):
        allocator.release(block)
    allocator.allocate(20 * MIB)
    assert allocator.reserved_bytes == 22 * MIB
    allocator.allocate(10 * MIB + 1)
    assert allocator.reserved_bytes == 34 * MIB


@pytest.mark.parametrize(("capacity", "reserved"), [(300, 300), (298, 200)])
def test_the_cache_is_freed_only_when_the_gpu_is_full(capacity, reserved):
    allocator = CachingAllocator(capacity * MIB)
    allocator.release(allocator.allocate(100 * MIB))
    allocator.allocate(200 * MIB)
    assert allocator.reserved_bytes == reserved * MIB


def test_a_segment_that_holds_one_tensor_cannot_be_freed():
    allocator = CachingAllocator(298 * MIB)
    allocator.release(allocator.allocate(100 * MIB))
    allocator.allocate(2 * MIB)
    with pytest.raises(OutOfMemory):
        allocator.allocate(200 * MIB)


def test_only_waste_that_cannot_be_freed_is_needed():
    freed = [("a", 100 * MIB), ("a", None), ("b", 200 * MIB)]
    assert reserved_bytes(freed, 200 * MIB) == (200 * MIB, 300 * MIB)
    pinned = [*freed[:2], ("c", 2 * MIB), freed[2]]
    assert reserved_bytes(pinned, 202 * MIB) == (300 * MIB, 300 * MIB)


class Growing(nn.Module):
    """Each temporary is larger than the last, so none fits in a cached segment."""

    def forward(self, x):
        return sum(x.repeat(1, 25 * n).sum() for n in range(1, 9))


def test_a_run_is_not_refused_for_memory_that_the_allocator_would_free():
    settings = {
        "model": f"{__name__}:Growing",
        "example": [{"shape": [MIB]}, {"shape": []}],  # the temporaries are 100 to 800 MiB
        "training": {"batch_size": 1},
    }
    context = CUDA_CONTEXT_BYTES + CUBLAS_WORKSPACE_BYTES
    roomy, small = (
        report_of(settings, mode="inference", device="cuda", budget=context + size * MIB)
        for size in (900, 790)
    )
    assert (roomy.fits, small.fits) == (True, False)
    assert roomy.reclaimable_bytes == sum(range(100, 800, 100)) * MIB
