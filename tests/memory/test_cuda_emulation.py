"""These tests check traces for CUDA, which are made on a CPU."""

import pytest
from torch import nn

from tests.memory.published_runs import PUBLISHED
from tests.memory.reports import NUMBERS, report_of, settings_of

MIB = 1 << 20


def test_gpt2_is_near_its_published_peak():
    _, settings, measure, published = PUBLISHED[0]
    assert measure(report_of(settings, device="cuda")) == pytest.approx(published * MIB, rel=0.15)


class Attends(nn.Linear):
    def forward(self, x):
        heads = super().forward(x.cuda()).unflatten(2, (1, 64)).transpose(1, 2).to("cuda:0")
        return nn.functional.scaled_dot_product_attention(heads, heads, heads, None, 0.1).mean(
            (1, 2)
        )


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_attention_never_holds_the_square_of_the_length(precision):
    settings = {
        "model": {"factory": f"{__name__}:Attends", "args": {"in_features": 8, "out_features": 64}},
        "example": [{"shape": [8192, 8]}, NUMBERS[1]],
        "training": {"batch_size": 1, "precision": precision},
    }
    report = report_of(settings, device="cuda")
    assert report.method == "trace"
    assert report.peak_bytes < 8192 * 8192 // 2


@pytest.mark.parametrize(("args", "copies"), [({}, 0), ({"foreach": True}, 1)])
def test_adamw_is_fused_unless_the_user_chooses_a_kernel(args, copies):
    """torch's foreach AdamW makes one temporary as large as the weights, and the fused one none."""
    settings = settings_of("mlp", {"batch_size": 1}, optimizer={"args": args})
    report = report_of(settings, device="cuda")
    weights_gradients_and_moments = 4 * 4 * report.parameters
    expected = weights_gradients_and_moments + copies * 4 * report.parameters
    assert report.peak_bytes == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("name", ["bi-lstm", "packed lstm", "cnn"])
def test_other_kinds_of_model_are_of_the_cpus_order(name):
    on_gpu, on_cpu = (report_of(settings_of(name), device=device) for device in ("cuda", "cpu"))
    assert on_gpu.method == on_cpu.method
    assert on_cpu.peak_bytes / 3 < on_gpu.peak_bytes < on_cpu.peak_bytes * 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["resnet-18", "bi-lstm", "gpt-2", "llama"])
def test_the_emulation_against_a_real_gpu(name):
    if name in ("gpt-2", "llama"):
        pytest.importorskip("transformers")
    run = settings_of(name, {"batch_size": 128, "precision": "bf16"})
    report = report_of(run, device="cuda", verify=True)
    print(f"{name}: predicted {report.peak_bytes:,} bytes, measured {report.measured_peak_bytes:,}")
    assert report.peak_bytes == pytest.approx(report.measured_peak_bytes, rel=0.15)
