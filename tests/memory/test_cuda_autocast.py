"""These tests check a step's own autocast, and autocast's rules, in a trace for CUDA."""

import sys

import pytest
import torch
from torch import nn

from tests.memory.reports import report_of

ROWS, WIDTH = 8192, 512
PROJECT = f"""
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

def build():
    return nn.Sequential(nn.Linear(64, {WIDTH}), nn.GELU(), nn.Linear({WIDTH}, 64), nn.GELU())

def plain(model, batch):
    return model(batch[0]).float().mean()

def block(model, batch):
    with torch.autocast("cuda", dtype=torch.bfloat16):
        return plain(model, batch)

def older_name(model, batch):
    with torch.cuda.amp.autocast():
        return plain(model, batch)

@torch.autocast("cuda", dtype=torch.bfloat16)
def decorated(model, batch):
    return plain(model, batch)

MADE_AT_IMPORT = torch.amp.autocast(device_type="cuda")

def made_at_import(model, batch):
    with MADE_AT_IMPORT:
        return plain(model, batch)

def device_of_the_batch(model, batch):
    with torch.autocast(device_type=batch[0].device.type):
        assert torch.is_autocast_enabled()
        assert model[0](batch[0][:1]).dtype == torch.float16  # CUDA's default
        return plain(model, batch)

@torch.autocast("cuda", enabled=False)
def disabled(model, batch):
    return plain(model, batch)

def disabled_by_device(model, batch):
    with torch.autocast("cuda"), torch.autocast(batch[0].device.type, enabled=False):
        return plain(model, batch)

def disabled_for_a_while(model, batch):
    with torch.autocast("cuda"):
        with torch.autocast("cuda", enabled=False):
            assert model[0](batch[0][:1]).dtype == torch.float32
        return plain(model, batch)

def recomputed(model, batch):
    with torch.autocast("cuda", dtype=torch.bfloat16):
        return checkpoint(model, batch[0], use_reentrant=False).float().mean()

class InFloat(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(ctx, x):
        assert x.dtype == torch.float32 and not torch.is_autocast_enabled("cuda")
        return x.mean()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.expand({ROWS}, 64)

def custom_function(model, batch):
    with torch.autocast("cuda"):
        return InFloat.apply(model(batch[0]))
"""


@pytest.fixture
def trace_of(tmp_path, monkeypatch):
    """The trace is the first to import the module, as it is in the tracing process."""
    (tmp_path / "own_autocast.py").write_text(PROJECT)
    monkeypatch.syspath_prepend(tmp_path)

    def trace(step, precision="fp32", device="cuda"):
        sys.modules.pop("own_autocast", None)
        settings = {
            "model": "own_autocast:build",
            "step": f"own_autocast:{step}",
            "example": [{"shape": [64]}],
            "training": {"batch_size": ROWS, "precision": precision},
        }
        report = report_of(settings, device=device)
        assert report.method == "trace"
        return report

    yield trace
    sys.modules.pop("own_autocast", None)


def bytes_per_number(report):
    return report.layers[1].output_bytes / (ROWS * WIDTH)


def test_a_steps_own_autocast_needs_what_the_precision_setting_does(trace_of):
    own, setting, without = trace_of("block"), trace_of("plain", "bf16"), trace_of("plain")
    assert own.peak_bytes == setting.peak_bytes < 0.6 * without.peak_bytes


@pytest.mark.filterwarnings("ignore:`torch.cuda.amp.autocast")
@pytest.mark.parametrize(
    "step",
    [
        *("older_name", "decorated", "made_at_import", "device_of_the_batch"),
        *("disabled_for_a_while", "recomputed", "custom_function"),
    ],
)
def test_each_way_to_ask_for_autocast_gives_half_precision(trace_of, step):
    assert bytes_per_number(trace_of(step)) == 2


@pytest.mark.parametrize("step", ["disabled", "disabled_by_device"])
def test_a_disabled_region_overrides_the_precision_setting(trace_of, step):
    assert bytes_per_number(trace_of(step, "bf16")) == 4


@pytest.mark.filterwarnings("ignore:.*Disabling")
def test_cuda_autocast_does_nothing_on_a_cpu_even_after_a_cuda_trace(trace_of):
    trace_of("block")
    assert bytes_per_number(trace_of("block", device="cpu")) == 4
    with torch.autocast("cpu"):
        assert not torch.is_autocast_enabled("cuda")
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).exp().dtype == torch.bfloat16


class AddsToFloats(nn.Module):
    def forward(self, x):
        places = torch.zeros(x.shape, dtype=torch.int64)
        return torch.zeros(x.shape).scatter_add(1, places, x)


LAYERS = {
    "layer norm": lambda: nn.LayerNorm(1000),
    "reflection padding": lambda: nn.ReflectionPad1d(0),
    "scatter_add": AddsToFloats,
}


def around(layer):
    return nn.Sequential(nn.Linear(64, 1000), LAYERS[layer](), nn.Linear(1000, 10))


@pytest.mark.parametrize(
    ("layer", "itemsize"), [("layer norm", 4), ("reflection padding", 2), ("scatter_add", 4)]
)
def test_operators_follow_cudas_rules_where_the_cpus_differ(layer, itemsize):
    """The sizes are from the lists of operators in the torch.amp manual."""
    settings = {
        "model": {"factory": f"{__name__}:around", "args": {"layer": layer}},
        "example": [{"shape": [64]}, {"shape": [], "dtype": "int64"}],
        "training": {"batch_size": 32, "precision": "bf16"},
    }
    assert report_of(settings, device="cuda").layers[2].output_bytes == 32 * 1000 * itemsize
