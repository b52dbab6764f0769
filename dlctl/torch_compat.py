"""This module holds all code that differs between torch releases, and torch's private names.

When a new release breaks dlctl, this is the file to change. Private names are used in two other
places: in the memory tracer, which is built on torch's internals, and in the list of modules that
hosts preload, because the launcher reads that list and must not import torch.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import pickle
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_iter as tree_iter
from torch.utils._pytree import tree_map as tree_map

_c10d: Any = distributed_c10d  # its private names and annotations vary between releases

RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])

# Older releases call these methods of a ProcessGroup by the names on the left.
COLLECTIVE_ALIASES = {
    "_allgather_base": "all_gather_single",
    "_reduce_scatter_base": "reduce_scatter_single",
    "alltoall_base": "all_to_all_single",
}

GLOO_WORKER_THREAD = "pt_gloo_runloop"

NORM_LAYERS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def store_on(listener: socket.socket) -> dist.TCPStore:
    """Start a TCPStore on this socket. Without a socket, a TCPStore binds every address."""
    host, port = listener.getsockname()[:2]
    return dist.TCPStore(
        host,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=RELEASE >= (2, 9),  # libuv gained support for a given socket during 2.8
    )


def gloo_backend(
    store: dist.Store, rank: int, size: int, address: str, timeout: timedelta
) -> dist.ProcessGroupGloo:
    """Make a gloo backend that listens on `address`. By default, torch uses the host's name."""
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=address)]
    options._timeout = timeout
    return dist.ProcessGroupGloo(store, rank, size, options)


def register_gloo_group(
    backend: dist.ProcessGroupGloo, store: dist.Store, name: str, global_ranks: Sequence[int]
) -> dist.ProcessGroup:
    """Make a process group of this backend, and register it as `dist.new_group` would."""
    gloo = dist.ProcessGroup.BackendType.GLOO
    group: Any = dist.ProcessGroup(store, backend.rank(), backend.size())
    group._set_default_backend(gloo)
    for device in ("cpu", "cuda"):
        group._register_backend(torch.device(device), gloo, backend)
    group._set_group_name(name)
    world, config, tag = _c10d._world, "cpu:gloo,cuda:gloo", f"ptd:{name}"
    if hasattr(_c10d, "_register_pg_in_world"):
        _c10d._register_pg_in_world(group, "gloo", store, name, config, add_to_default_tag=True)
    else:
        _c10d._register_process_group(name, group)
        world.pg_map[group] = "gloo", store
        world.pg_names[group] = name
        world.pg_backend_config[group] = config
        world.pg_to_tag[group] = tag
        for each in ("", tag):
            world.tags_to_pg.setdefault(each, []).append(group)
    world.pg_group_ranks[group] = {each: n for n, each in enumerate(global_ranks)}
    return group


def is_registered(group: dist.ProcessGroup) -> bool:
    return group in _c10d._world.pg_map


def set_default_group(group: dist.ProcessGroup | None) -> None:
    _c10d._update_default_pg(group)


def default_store() -> dist.Store:
    return _c10d._get_default_store()


def collective_counts() -> dict[str, int]:
    """Return how many collectives this process has started in each of its groups, by name."""
    counts = {}
    for group, name in list(_c10d._world.pg_names.items()):
        # Not every backend counts, and a group may be destroyed meanwhile.
        with contextlib.suppress(RuntimeError, AttributeError):
            backends = map(group._get_backend, group._device_types)
            counts[name] = sum(each._get_sequence_number_for_group() for each in backends)
    return counts


def has_pending_collective() -> bool:
    """Return whether the flight recorder holds a collective that has started and not finished.

    torch 2.8 records none of gloo's collectives. No call here queries a CUDA event, which would
    break the capture of a CUDA graph.
    """
    bindings: Any = torch._C._distributed_c10d

    def is_behind(dump: Callable[..., bytes]) -> bool:
        groups = pickle.loads(dump(False, False, True)).get("pg_status", {}).values()
        return any(
            int(each["last_completed_collective"]) < int(each["last_enqueued_collective"])
            for each in groups
        )

    if hasattr(bindings, "_dump_nccl_trace") and is_behind(bindings._dump_nccl_trace):
        return True
    if not (hasattr(bindings, "_dump_fr_trace") and is_behind(bindings._dump_fr_trace)):
        return False
    # gloo may finish collectives out of order, so only its entries are sure.
    entries = pickle.loads(bindings._dump_fr_trace(True, False, True)).get("entries", ())
    return any(not entry["retired"] and not entry["is_p2p"] for entry in entries)


def all_gather_single(output: Tensor, own: Tensor, group: dist.ProcessGroup | None = None) -> None:
    """Gather every rank's tensor into one. Newer releases warn about the older name."""
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(output, own, group)


def ddp_without_broadcasts(module: nn.Module, **options: Any) -> DistributedDataParallel:
    """Wrap a module in a DDP that sends no buffers. Only torch 2.6 sends the weights, once."""
    known = inspect.signature(DistributedDataParallel.__init__).parameters
    buffers = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
    options |= {name: False for name in (buffers, "init_sync") if name in known}
    return DistributedDataParallel(module, **options)


class GatheredParameter(NamedTuple):
    """The two forms of a parameter under FSDP2. A backward pass gives `gathered` the gradient."""

    sharded: Tensor
    gathered: Tensor
    is_replaced: bool
    """Whether `gathered` has been given other data, which later all-gathers would not reach."""


def before_reduce_scatter(module: Any, callback: Callable[[list[GatheredParameter]], None]) -> None:
    """Call `callback` whenever FSDP2 is about to reduce the gradients of this module."""
    group = module._get_fsdp_state()._fsdp_param_group
    if group is None:  # The module has no parameters of its own.
        return
    reduce_scatter = group.post_backward

    def post_backward(*unused: Any) -> None:
        # Older releases have no dtype for a module that was all frozen, which a hook may change.
        if getattr(group, "_orig_dtype", True) is None:
            group._init_mp_dtypes()
        gathered = (each for each in group.fsdp_params if hasattr(each, "_unsharded_param"))
        callback([_describe_gathered(each) for each in gathered])
        reduce_scatter()

    group.post_backward = post_backward


def _describe_gathered(fsdp_parameter: Any) -> GatheredParameter:
    gathered, buffers = fsdp_parameter.unsharded_param, fsdp_parameter.all_gather_outputs
    # A tensor subclass, as for float8, has its own way to be gathered.
    is_plain = type(gathered) is nn.Parameter
    is_replaced = is_plain and gathered.untyped_storage() is not buffers[0].untyped_storage()
    return GatheredParameter(fsdp_parameter.sharded_param, gathered, is_replaced)


def local_tensor(dtensor: Any) -> Tensor:
    """Return a DTensor's local part. `to_local` would add to the autograd graph."""
    return dtensor._local_tensor.detach()


def dtensor_like(dtensor: Any, local: Tensor, shape: torch.Size) -> Tensor:
    """Make a contiguous DTensor of this shape, with another one's mesh and placements."""
    stride = torch.empty(shape, device="meta").stride()
    meta = dtensor._spec.tensor_meta._replace(shape=shape, stride=stride, dtype=local.dtype)
    # `from_local` would move an offloaded part to the mesh's device.
    spec = type(dtensor._spec)(dtensor.device_mesh, dtensor.placements, meta)
    return type(dtensor)(local, spec, requires_grad=False)


def mixing_dtensors() -> AbstractContextManager[None]:
    """Return a context in which one operator may take both DTensors and ordinary tensors."""
    from torch.distributed.tensor.experimental import implicit_replication

    return implicit_replication()


def after_backward(callback: Callable[[], object]) -> None:
    """Call `callback` when the running backward pass has computed its last gradient."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(callback)


def cpu_multiplies_quickly(dtype: torch.dtype) -> bool:
    """Return whether torch has a fast matrix product for a half dtype on this machine's CPU."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}[dtype]
    if not torch.backends.mkldnn.is_available():
        return False
    return getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()


def has_scale(scaler: torch.amp.GradScaler) -> bool:
    """Return whether a scaler has created its scale, which it does at its first loss."""
    return scaler._scale is not None


def version_counter(tensor: Tensor) -> int:
    """Return a number that grows whenever the tensor is changed in place."""
    return tensor._version


def view_base(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    return buffer_name not in module._non_persistent_buffers_set


def own_buffers(module: nn.Module) -> Mapping[str, Tensor | None]:
    """Return a module's buffers by name. Unlike `named_buffers`, this keeps repeats and None."""
    return module._buffers


def child_modules(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Return a module's children by name. Unlike `named_children`, this keeps repeats and None."""
    return module._modules


@functools.cache
def tracing_dispatch_key() -> str:
    """Return the dispatch key that the memory tracer enables in order to see every operator.

    The Fake key is unused in releases whose fake tensors are written in Python. In releases that
    implement them in C++, backward formulas avoid in-place operators while Fake is enabled, so a
    traced step would need more memory than a real one. There the tracer uses the Negative key,
    which only marks the imaginary part of a conjugate and which torch never enables.
    """
    fake: Any = torch._C._parse_dispatch_key("Fake")
    return "Negative" if torch._C._dispatch_has_backend_fallback(fake) else "Fake"


def generated_source_files() -> list[str]:
    """List the modules that importing torch wrote to a temporary folder, as older releases do."""
    file = getattr(sys.modules.get("_remote_module_non_scriptable"), "__file__", None)
    return [file] if file else []
