"""Under every cache mode a model gives what the plain model gives, bit for bit."""

import copy
import gc
import inspect
import pickle
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import dlctl
from dlctl.errors import SettingError, TrainingError
from dlctl.model.activations.offload import Offloader, using_offloader
from dlctl.model.activations.policy import (
    NO_PLAN_WARNING,
    OFFLOAD_ON_CPU_WARNING,
    apply_cache_settings,
    cached_units,
)
from dlctl.spec.run.activations import CacheSettings
from tests.memory import zoo
from tests.memory.reference_steps import loss_of, training_step, true_peak

CPU = torch.device("cpu")


class NumpyOffloader(Offloader):
    """This offloads tensors to numpy's memory, which torch's allocator does not see."""

    def __init__(self):
        self.moved = []

    def supports(self, device):
        return True

    def to_host(self, data):
        self.moved.append(data.nbytes)
        return data.numpy().copy()

    def to_device(self, offloaded, device):
        return torch.from_numpy(offloaded).clone()


class WithBlock(nn.Module):
    """This model calls `block` in the way that `call` says."""

    def __init__(self, block, call=lambda block, x: block(x)):
        super().__init__()
        self.first, self.block, self.call = nn.Linear(32, 32), block, call

    def forward(self, x):
        return self.call(self.block, self.first(x))


class Structured(nn.Linear):
    def forward(self, pair, *, scale, extra):
        return {"out": (super().forward(pair[0] * pair[1]).tanh() * scale + extra["bias"], None)}


class UsesPythonRandom(nn.Linear):
    def forward(self, x):
        return (super().forward(x) * random.random() * np.random.rand()).sin()


class CountsCalls(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        self.penalty = x.square().mean()
        return (super().forward(x) * self.calls).sin()


class MovingCodebook(nn.Linear):
    """This changes a large buffer without autograd seeing it, as a VQ-VAE does."""

    def __init__(self):
        super().__init__(32, 32)
        self.register_buffer("codes", torch.randn(1024, 32))

    def forward(self, x):
        out = (super().forward(x) @ self.codes.clone().T).sin()
        self.codes.data.mul_(0.9)
        return out


def added_in_place(block, x):
    x += block(x)
    return x


def linear():
    return nn.Linear(32, 32)


def chain(*layers):
    return nn.Sequential(*layers)


BLOCKS = {
    "dropout": lambda: WithBlock(chain(linear(), nn.Dropout(), linear())),
    "batch norm": lambda: WithBlock(chain(nn.BatchNorm1d(32, momentum=None), nn.Tanh())),
    "spectral norm": lambda: WithBlock(nn.utils.parametrizations.spectral_norm(linear())),
    "old spectral norm, called twice": lambda: WithBlock(
        nn.utils.spectral_norm(linear()), lambda block, x: block(block(x))
    ),
    "in-place first layer": lambda: WithBlock(
        chain(nn.LeakyReLU(inplace=True), linear()), lambda block, x: block(x) + x
    ),
    "input changed afterwards": lambda: WithBlock(chain(nn.Tanh(), linear()), added_in_place),
    "shared": lambda: WithBlock(chain(*[chain(linear(), nn.BatchNorm1d(32))] * 3)),
    "frozen": lambda: WithBlock(chain(linear(), nn.GELU()).requires_grad_(False)),
    "bidirectional": lambda: WithBlock(
        nn.LSTM(32, 8, 2, dropout=0.3, bidirectional=True), lambda block, x: block(x)[0]
    ),
    "attention": lambda: WithBlock(
        nn.MultiheadAttention(32, 4), lambda block, x: block(x, x, x)[0]
    ),
    "keywords and tuples": lambda: WithBlock(
        Structured(32, 32),
        lambda block, x: block((x, x.cos()), scale=2, extra={"bias": x})["out"][0],
    ),
    "python's random numbers": lambda: WithBlock(UsesPythonRandom(32, 32)),
    "attributes": lambda: WithBlock(CountsCalls(32, 32), lambda block, x: block(x) + block.penalty),
    "large buffer": lambda: WithBlock(MovingCodebook()),
}


def history(model, loss, precision=None):
    """Return the losses, gradients and state of three steps, and the next random number."""
    torch.manual_seed(1)
    random.seed(1)
    np.random.seed(1)
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.01), []
    for _ in range(3):
        with torch.autocast("cpu", precision, enabled=precision is not None):
            value = loss(model)
        value.backward()
        seen.append(
            (value, {name: p.grad for name, p in model.named_parameters() if p.requires_grad})
        )
        optimizer.step()
        optimizer.zero_grad()
    return seen, model.state_dict(), torch.rand(1), random.random()


def assert_same_history(build, change, loss, precision=None):
    def built():
        torch.manual_seed(0)
        return build()

    changed = built()
    change(changed)
    with using_offloader(NumpyOffloader()):
        found = history(changed, loss, precision)
    torch.testing.assert_close(found, history(built(), loss, precision), rtol=0, atol=0)


def square(model):
    return model(torch.randn(16, 32)).square().mean()


@pytest.mark.parametrize("mode", ["none", "host"])
@pytest.mark.parametrize("block", BLOCKS)
def test_results_are_those_of_the_plain_model(block, mode):
    assert_same_history(BLOCKS[block], lambda m: dlctl.set_cache_mode(m, mode, "block"), square)


@pytest.mark.parametrize("mode", ["none", "host"])
def test_results_are_the_same_under_autocast(mode):
    def change(model):
        dlctl.set_cache_mode(model, mode, "block")

    assert_same_history(BLOCKS["dropout"], change, square, torch.bfloat16)


@pytest.mark.parametrize("name", ["vae", "t5", "packed lstm"])
def test_real_models_recompute_exactly(name):
    case = zoo.CASES[name]
    batch = torch.utils.data.default_collate(case.examples()[:2])
    assert_same_history(
        case.model, lambda m: dlctl.set_cache_mode(m, "none"), lambda m: loss_of(m, batch)
    )


def test_nested_modes_and_segments_give_the_same_results():
    def build():
        return chain(
            *(chain(linear(), nn.BatchNorm1d(32), nn.ReLU(True), nn.Dropout()) for _ in range(5))
        )

    layers = {"0-2": "none", "1.1": "device", "2.0": "host", "3": "host", "3.1-3": "none"}
    settings = CacheSettings(default="none", layers=layers)
    assert_same_history(build, lambda model: apply_cache_settings(model, settings, CPU), square)


def peak_with(layers):
    case = zoo.Case(zoo.deep_mlp, zoo.labelled(128), 2048, {"width": 32, "depth": 24})

    def make_step():
        model = case.model()
        apply_cache_settings(model, CacheSettings(layers=layers), CPU)
        return training_step(model, case.batch())

    with using_offloader(NumpyOffloader()):
        return true_peak(make_step)


def test_modes_free_the_memory_that_they_should():
    plain, one_output = peak_with({}), 2048 * 32 * 4
    # The segment's last output stays, as the next layer saves it.
    assert plain - peak_with({"1-8": "none"}) == pytest.approx(7 * one_output, rel=0.01)
    assert plain - peak_with({"1-8": "host"}) == pytest.approx(8 * one_output, rel=0.01)


def test_host_moves_each_activation_once_and_no_parameter():
    model = dlctl.set_cache_mode(chain(linear(), nn.ReLU(), linear(), nn.Tanh()), "host")
    with using_offloader(offloader := NumpyOffloader()):
        model(torch.randn(100, 32))
    assert offloader.moved == [100 * 32 * 4] * 3  # the input, and the outputs of ReLU and Tanh


def test_a_key_value_cache_is_not_kept_alive():
    case = zoo.CASES["llama"]

    def peak(use_cache):
        def make_step():
            model = dlctl.set_cache_mode(case.model(), "none")
            model.config.use_cache = use_cache
            return training_step(model, torch.utils.data.default_collate(case.examples()[:2]))

        return true_peak(make_step)

    assert peak(True) == pytest.approx(peak(False), rel=0.001)


def test_a_tensor_left_on_a_layer_does_not_chain_steps_together():
    model = dlctl.set_cache_mode(WithBlock(CountsCalls(32, 32)), "none", "block")
    storages = []
    for _ in range(4):
        square(model).backward()
        storages.append(weakref.ref(model.block.penalty.untyped_storage()))
    gc.collect()
    assert storages[0]() is None


def test_backward_can_run_twice():
    def gradient(model):
        torch.manual_seed(0)
        loss = square(model)
        loss.backward(retain_graph=True)
        loss.backward()
        return model.first.weight.grad

    plain = BLOCKS["in-place first layer"]()
    changed = dlctl.set_cache_mode(copy.deepcopy(plain), "none", "block")
    assert torch.equal(gradient(changed), gradient(plain))


def test_an_input_that_starts_to_change_in_place_is_an_error():
    model = dlctl.set_cache_mode(WithBlock(chain(nn.Tanh(), linear())), "none", "block")
    square(model).backward()
    model.call = added_in_place
    with pytest.raises(TrainingError, match="an input of block was changed in place"):
        square(model).backward()


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_trains_its_own_weights_and_keeps_its_modes(duplicate):
    model = dlctl.set_cache_mode(chain(linear(), nn.Tanh(), linear()), "none", ["0-1", "2"])
    copied = duplicate(model)
    square(copied).backward()
    assert all(each.grad is None for each in model.parameters())
    assert all(each.grad is not None for each in copied.parameters())
    assert [unit.name for unit, _ in cached_units(copied)] == ["0-1", "2"]


def test_class_and_signature_stay():
    model = dlctl.set_cache_mode(WithBlock(Structured(32, 32)), dlctl.CacheMode.NONE, "block")
    assert type(model.block) is Structured
    assert list(inspect.signature(model.block.forward).parameters) == ["pair", "scale", "extra"]


def test_a_compiled_model_still_recomputes():
    model, calls = BLOCKS["dropout"](), []
    model.block[0].register_forward_hook(lambda *_: calls.append(1))
    dlctl.set_cache_mode(model, "none", "block").compile(backend="aot_eager")
    square(model).backward()
    assert len(calls) == 2


def modes_under(model, **settings):
    apply_cache_settings(model, CacheSettings(**settings), CPU)
    return {unit.name: mode.value for unit, mode in cached_units(model)}


def test_the_default_is_for_the_outermost_repeated_blocks_else_the_children():
    layers = [f"transformer.{side}.layers.{n}" for side in ("encoder", "decoder") for n in (0, 1)]
    assert list(modes_under(zoo.Translator(), default="none")) == layers
    assert list(modes_under(zoo.Vae(), default="none")) == ["encoder", "decoder"]
    assert list(modes_under(nn.GRU(2, 2), default="none")) == [""]


def test_the_most_specific_pattern_wins_in_any_order():
    layers = {"down.1": "host", "down": "none", "*.0": "device", "u*.0": "none"}
    expected = {"down.0": "device", "down.1": "host", "up.0": "none"}
    for ordered in (layers, dict(reversed(layers.items()))):
        found = modes_under(zoo.UNet(), layers=ordered)
        assert {name: found[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("pattern", "hint"),
    [
        ("transformer.encoder.layer.*", "did you mean transformer.encoder.layers.*"),
        ("layers.0", "did you mean transformer.encoder.layers.0 or transformer.decoder.layers.0"),
        ("transformer.encoder.layers.1-0", "did you mean"),
        ("zzz", "the model has embedding, transformer, head"),
    ],
)
def test_a_pattern_that_matches_nothing_names_near_ones(pattern, hint):
    with pytest.raises(SettingError) as raised:
        modes_under(zoo.Translator(), layers={pattern: "none"})
    assert raised.value.key == ("cache", "layers", pattern)
    assert raised.value.hints[0].startswith(hint)


def test_settings_that_have_no_effect_give_a_warning():
    assert apply_cache_settings(zoo.mlp(), CacheSettings(default="host"), CPU) == [
        OFFLOAD_ON_CPU_WARNING
    ]
    assert apply_cache_settings(zoo.mlp(), CacheSettings(default="auto"), CPU) == [NO_PLAN_WARNING]
    with pytest.raises(SettingError, match="auto is not a cache mode"):
        dlctl.set_cache_mode(zoo.mlp(), "auto")


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_is_refused_by_name():
    with pytest.raises(SettingError, match="block holds TorchScript"):
        dlctl.set_cache_mode(WithBlock(torch.jit.script(linear())), "none")


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["none", "host"])
def test_modes_on_a_gpu_keep_less_and_change_nothing(mode):
    def run(model):
        torch.manual_seed(0)
        before = torch.cuda.memory_allocated()
        loss = model(torch.randn(4096, 128, device="cuda")).square().mean()
        kept = torch.cuda.memory_allocated() - before
        loss.backward()
        return kept, [each.grad for each in model.parameters()]

    plain = zoo.normed_mlp().cuda()
    kept, gradients = run(dlctl.set_cache_mode(copy.deepcopy(plain), mode))
    plain_kept, plain_gradients = run(plain)
    assert kept < plain_kept
    torch.testing.assert_close(gradients, plain_gradients)
