"""The rules that a GPU sets for training, checked on CPUs with strict stand-ins."""

import contextlib
import dataclasses
import queue
import threading
import time
from collections import deque
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

from dlctl.data import prefetch
from dlctl.data.datasets import DataSource
from dlctl.data.loader import BatchLoader
from dlctl.data.sampler import BatchLayout
from dlctl.model import seeding
from dlctl.model.batches import tensors_in, to_device
from dlctl.model.engine import Batch, TrainingEngine
from dlctl.model.frozen_weights import FrozenWeights
from dlctl.model.optimizers import can_fuse
from dlctl.model.tensors import FlatCopy, to_host
from dlctl.spec.load.run_file import load_run_file
from dlctl.spec.run.data import DataSettings
from dlctl.training.checkpointer import WorkerStateDict
from dlctl.training.checkpoints import state_dict
from dlctl.training.checkpoints.emergency import EmergencySaver
from dlctl.training.checkpoints.storage import part_writer, read_part
from dlctl.training.runtime.cuda_streams import CudaStreams
from dlctl.training.runtime.heartbeat import Heartbeat
from dlctl.training.runtime.timeline import Timeline
from dlctl.training.worker_state import WorkerState
from tests.support import PROJECT
from tests.support.project import nets, sets
from tests.support.project.gpu_stand_ins import StuckGpuTensor
from tests.support.reference import assert_same_weights, train_plainly

META, CUDA = torch.device("meta"), torch.device("cuda:0")
WATCHED = {"hooks": ["gpu_stand_ins.py:WatchesTheDevice"]}


def config_with(**overrides):
    return load_run_file(PROJECT / "run.yaml", overrides=overrides).config


@pytest.mark.parametrize(
    ("workers", "accumulate", "more"),
    [
        (1, 1, {}),
        (2, 1, {"model": "nets.py:normalised", "training.clip_norm": 1}),
        (2, 2, {"model": "nets.py:NextToken", "data.train": "sets.py:mappings"}),
        (2, 2, {"strategy": {"kind": "parameter-averaging"}}),
    ],
)
def test_a_step_reads_from_the_device_once_after_its_backward_passes(
    ddp_cluster, workers, accumulate, more
):
    sizes = {"training.accumulate": accumulate, "training.batch_size": 2, "training.steps": 3}
    run = ddp_cluster.train(workers, WATCHED | more | sizes)
    for rank in range(workers):
        log = [each for each in run.notes(rank) if each in ("backward", "read")]
        assert log == ["backward"] * accumulate + ["read"]


def test_the_weight_from_a_custom_step_is_not_read_before_the_backward_pass():
    """The model is on the meta device, where any read raises an error."""
    model = nets.Tagger().to(META)
    engine = TrainingEngine(config_with(), model, torch.device("cpu"))
    engine.device, engine.step_function._custom = META, nets.divides_by_its_count
    batch = Batch(sets.sentences()[:4], 4)
    with engine.microbatch(batch):
        engine.forward_loss(batch, []).backward()
    assert model.head.bias.grad.is_meta


def test_buffers_are_not_copied_one_by_one(ddp_cluster):
    def copies(layers):
        model = {"factory": "nets.py:many_buffers", "args": {"layers": layers}}
        return ddp_cluster.train(2, WATCHED | {"model": model}).notes(1).count("copy")

    assert copies(40) == copies(1)


@pytest.mark.parametrize("compression", ["none", "bf16"])
def test_sparse_gradients_need_no_sparse_collective(ddp_cluster, compression):
    settings = {"model": {"factory": "nets.py:Tagger", "args": {"sparse": True}}}
    settings |= {"data.train": "sets.py:sentences", "strategy.compression": compression}
    plain = train_plainly(lambda: nets.Tagger(sparse=True), sets.sentences(), 12)
    tolerance = 1e-5 if compression == "none" else 1e-2
    assert_same_weights(ddp_cluster.train(3, WATCHED | settings).weights, plain, tolerance)


def test_the_gpus_time_in_the_backward_pass_counts_as_compute(ddp_cluster):
    slow = {"factory": "gpu_stand_ins.py:SlowBackward", "args": {"seconds": 0.05}}
    run = ddp_cluster.train(2, {"hooks": [slow]})
    for task in run.state.tasks.values():
        assert task.seconds["compute"] >= 0.05 * run.state.step


@pytest.mark.parametrize(
    ("arguments", "dtype", "fused"),
    [
        ({}, torch.float32, True),
        ({}, torch.bfloat16, True),
        ({}, torch.complex64, False),
        ({"foreach": True}, torch.float32, False),
    ],
)
def test_adam_is_fused_on_cuda_even_for_one_worker(arguments, dtype, fused):
    config = config_with(optimizer={"factory": "torch.optim:AdamW", "args": arguments})
    parameters = [SimpleNamespace(device=CUDA, is_floating_point=lambda: dtype.is_floating_point)]
    assert can_fuse(torch.optim.AdamW, config, parameters) == fused


def test_an_emergency_save_runs_no_kernel(ddp_cluster, tmp_path):
    fault = {"call": 4, "mark": str(tmp_path / "mark")}
    settings = {"step": {"factory": "gpu_stand_ins.py:step_that_sticks", "args": fault}}
    settings |= {"hooks": ["gpu_stand_ins.py:KeepsTheOptimizer"], "recovery.max_restarts": 1}
    run = ddp_cluster.train(1, settings | {"optimizer": {"factory": "torch.optim:AdamW"}})
    assert run.starts() == [0, 3]
    plain = train_plainly(nets.mlp, sets.points(), 4, optimizer=torch.optim.AdamW)
    assert_same_weights(run.weights, plain, 0)


ODD_TENSORS = {
    "with gaps": torch.arange(24.0).view(4, 6)[1:, ::2],
    "expanded": torch.arange(3).expand(2, 3),
    "expanded from one": torch.tensor(7).expand(3),
    "channels last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "one number": torch.tensor(True),
    "one of many": torch.arange(6.0).bfloat16()[::4][1:],
    "empty": torch.empty(0, 3),
}


def test_tensors_of_any_layout_leave_the_gpu_by_plain_copies():
    copied = {name: to_host(StuckGpuTensor(each)) for name, each in ODD_TENSORS.items()}
    torch.testing.assert_close(copied, ODD_TENSORS, rtol=0, atol=0)


def test_a_flat_copy_keeps_the_values_of_any_layout():
    torch.testing.assert_close(FlatCopy(ODD_TENSORS).tensors(), ODD_TENSORS, rtol=0, atol=0)


@pytest.fixture
def gpu(monkeypatch):
    """Stands in for torch.cuda's streams. Events that are recorded while `stuck` never complete."""
    gpu = SimpleNamespace(stuck=False, current=threading.local())

    def stream(*_, **__):
        assert not gpu.stuck, "making a stream may wait for the kernel that is stuck"
        return Mock(query=lambda: not gpu.stuck, record_event=lambda event: event)

    def event(**_):
        completes = not gpu.stuck
        return Mock(query=lambda: completes)

    @contextlib.contextmanager
    def on_stream(chosen):
        gpu.current.stream = chosen
        yield

    gpu.training = stream()
    stand_ins = {"Stream": stream, "Event": event, "stream": on_stream, "set_device": Mock()}
    for name, each in (stand_ins | {"current_stream": lambda _: gpu.training}).items():
        monkeypatch.setattr(torch.cuda, name, each)
    gpu.streams = CudaStreams(CUDA)
    gpu.streams.start()
    return gpu


@pytest.mark.parametrize("stuck", ["after the commit", "in a hook"])
def test_an_emergency_save_never_waits_behind_a_stuck_collective(gpu, stuck, monkeypatch):
    monkeypatch.setattr("dlctl.training.checkpoints.emergency._LOCK_SECONDS", 0.05)
    asked, answered, saved_on = threading.Event(), threading.Event(), []

    def commands():
        asked.wait()
        yield "save"
        answered.set()

    saver = EmergencySaver(Mock(commands=commands), Mock(), Mock(timeline=Timeline()), gpu.streams)
    saver.enable(Mock(), lambda: saved_on.append(gpu.current.stream))
    with saver.updating():
        gpu.stuck = stuck == "in a hook"
    gpu.stuck = True
    asked.set()
    assert answered.wait(30)
    assert len(saved_on) == (stuck == "after the commit")
    assert gpu.training not in saved_on


@pytest.mark.parametrize("stuck", [True, False])
def test_a_worker_that_blocks_on_the_device_reports_that_it_waits(gpu, stuck, tmp_path):
    gpu.stuck, timeline, heartbeats = stuck, Timeline(), queue.SimpleQueue()
    timeline.enter("compute")
    timeline.last_progress = time.monotonic() - 60

    def emit(heartbeat):
        heartbeats.put(heartbeat)
        raise OSError  # This ends the heartbeat thread.

    context = SimpleNamespace(folder=tmp_path, emit=emit)
    Heartbeat(context, Mock(timeline=timeline), "worker:0", "worker", gpu.streams.is_busy)
    assert (heartbeats.get(timeout=30)["waited"] > 0) == stuck


class Graph:
    def __init__(self, nodes):
        self.nodes = nodes

    def to(self, device):
        return Graph(self.nodes.to(device))


@dataclasses.dataclass(frozen=True)
class Pair:
    left: torch.Tensor
    name: str


def test_every_part_of_a_nested_batch_is_moved():
    ones = torch.ones(2)
    parts = (pack_sequence([ones]), Graph(ones), Pair(ones, "a"), deque([ones]), "text")
    packed, graph, pair, recent, text = to_device({"inner": [parts]}, META)["inner"][0]
    assert all(each.is_meta for each in (packed.data, graph.nodes, pair.left, recent[0]))
    assert packed.batch_sizes.is_cpu
    assert (pair.name, text) == ("a", "text")


@pytest.mark.parametrize("settings", [{"prefetch": 0}, {"prefetch": 2}, {"loaders": 1}])
def test_batches_are_pinned_and_keep_their_types(monkeypatch, settings):
    class PinningLoader(DataLoader):
        """With no GPU, DataLoader would ignore `pin_memory`."""

        def __iter__(self):
            wanted, self.pin_memory = self.pin_memory, False
            return (pin_memory(each) if wanted else each for each in super().__iter__())

    monkeypatch.setattr(prefetch, "DataLoader", PinningLoader)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.to(META))
    source = DataSource(sets.ragged(), sets.pad, False)
    loader = BatchLoader(source, BatchLayout(1, 4), 0, 0, DataSettings(**settings), pin=True)
    batches = [batch.data for step in loader.steps(0) for batch in step.batches]
    assert [type(each) for each in batches] == [tuple] * 6
    assert all(each.is_meta for each in tensors_in(batches))


class Averager:
    """This hook keeps a moving average on the GPU, and a copy of the best weights on the CPU."""

    state = {}

    def post_update(self, context):
        pass

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def worker_on_meta(tmp_path):
    config = config_with(hooks=[f"{__name__}:Averager"])
    runtime = Mock(config=config, device=META, rank=1, world_size=2)
    engine = TrainingEngine(config, nets.WithExtraState().to(META), torch.device("cpu"))
    loader = BatchLoader(
        DataSource(sets.points(), None, False), BatchLayout(2, 4), 1, 0, config.data
    )
    frozen = FrozenWeights(engine.named_parameters(), {}, config)
    return WorkerState(runtime, Mock(resume_point=None), engine, frozen, loader, tmp_path)


def test_hooks_get_the_device_and_the_batch_on_it(tmp_path):
    worker = worker_on_meta(tmp_path)
    worker.next_batches()
    assert worker.hook_context.device == META
    assert [each.device for each in worker.hook_context.batch] == [META, META]


def test_the_state_of_hooks_and_layers_comes_back_where_it_was(tmp_path):
    def through_a_file(name, value):
        with (tmp_path / name).open("wb") as file:
            part_writer(value)(file)
        return read_part(tmp_path / name)

    before, after = worker_on_meta(tmp_path), worker_on_meta(tmp_path)
    state = {"best": torch.ones(2), "average": deque([StuckGpuTensor(torch.ones(2))])}
    before.hooks._hooks[0].state = before.engine.model.state = state
    saving = WorkerStateDict(before)
    weights = nets.WithExtraState().state_dict()
    strategy = Mock(
        committed_tensors=lambda: {n: weights[n] for n in ("weight", "bias")}, state_dict=dict
    )
    shard = through_a_file("shard", saving.shard(strategy))
    rank_state = through_a_file("rank", saving.snapshot()[1])
    checkpoint = Mock(
        train_state=saving.train_state(),
        worker_shard=lambda name: shard,
        rank_state=lambda: (rank_state, True),
    )
    WorkerStateDict(after).restore(checkpoint)
    for restored in (after.hooks._hooks[0].state, after.engine.model.state):
        assert restored["best"].is_cpu and restored["average"][0].is_meta


def test_state_from_a_run_on_cpus_goes_to_the_gpu_except_for_rng_state():
    state = {"average": torch.ones(2), "generator": torch.Generator().get_state()}
    restored = state_dict.to_devices(
        state, state_dict.device_flags(state, torch.device("cpu")), META
    )
    assert restored["average"].is_meta and restored["generator"].is_cpu


@pytest.mark.parametrize(("dropout", "reseeds"), [(0.5, False), (0, True)])
def test_cudnns_dropout_state_outlives_the_seeding_of_each_batch(monkeypatch, dropout, reseeds):
    """cuDNN rebuilds the state when the default generator itself is seeded."""
    default = Mock()
    monkeypatch.setattr(seeding, "_cuda_generator", None)
    monkeypatch.setattr(torch.cuda, "default_generators", [default])
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "manual_seed", default.manual_seed)
    seeding.keep_cudnn_dropout_state(nn.Sequential(nn.LSTM(2, 2, 2, dropout=dropout)), CUDA)
    seeding.seed_everything(7)
    assert default.manual_seed.called == reseeds
    assert default.graphsafe_get_state().manual_seed.called != reseeds
