"""Estimates the GPU memory that NCCL allocates outside torch's allocator, from its defaults."""

from __future__ import annotations

ASSUMPTION = "NCCL has its default buffers, and GPUs in one machine are joined by NVSwitch"

_KIB, _MIB = 1 << 10, 1 << 20
_PAGE_BYTES = 2 * _MIB
# The default buffers of the protocols Simple, LL128 and LL, from NCCL's src/init.cc.
_PROTOCOL_BYTES = 4 * _MIB + 4800 * _KIB + 512 * _KIB
# The receiver holds those buffers rounded up to pages, and the sender holds one page.
_CONNECTION_BYTES = -(-_PROTOCOL_BYTES // _PAGE_BYTES) * _PAGE_BYTES + _PAGE_BYTES
# A GPU connects to its neighbours in the ring and the tree, however many workers there are.
_MOST_PEERS = 3
# NCCL opens more channels for faster links. GPUs in one machine are assumed to have NVSwitch.
_NVSWITCH_CHANNELS, _NETWORK_CHANNELS = 24, 2


def nccl_buffer_bytes(workers: int, shares_machine: bool) -> int:
    """Return the size of one communicator's buffers on each worker's GPU."""
    channels = _NVSWITCH_CHANNELS if shares_machine else _NETWORK_CHANNELS
    return channels * min(workers - 1, _MOST_PEERS) * _CONNECTION_BYTES
