"""These tests check traces for CUDA, which are made on a CPU."""

import pytest
from torch import nn

from tests.memory.published_runs import PUBLISHED
from tests.memory.reports import NUMBERS, report_of, settings_of

MIB = 1 << 20


def test_gpt2_is_near_its_published_peak():
    _, settings, measure, published = PUBLISHED[0]
    assert measure(report_of(settings, device="cuda")) == pytest.approx(published * MIB, rel=0.03)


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


STATE = 4 * 4  # bytes for each parameter: the weight, its gradient and AdamW's two moments
LSTM_OUTPUT, EMBEDDED = 32 * 64 * 2 * 128 * 4, 32 * 64 * 48 * 4
CUDNN_RESERVE = LSTM_OUTPUT * 2 * 6  # each of two layers saves four gates and two states
PEAKS = {
    # cuDNN's backward pass holds its reserve, a workspace as large, and its input and output
    # with their gradients.
    "bi-lstm": STATE * 584_906 + 2 * CUDNN_RESERVE + 2 * (LSTM_OUTPUT + EMBEDDED),
    # The first ReLU's backward pass holds the batch, the ReLU's output and two gradients as large.
    "cnn": STATE * 75_210 + 64 * 32 * 32 * (3 + 3 * 32) * 4,
}


# A packed sequence has no formula: it is traced cell by cell, and torch releases differ there.
@pytest.mark.parametrize("name", [*PEAKS, "packed lstm"])
def test_recurrent_and_convolutional_models_have_their_expected_peaks(name):
    on_gpu, on_cpu = (report_of(settings_of(name), device=device) for device in ("cuda", "cpu"))
    assert on_gpu.method == on_cpu.method
    assert on_cpu.peak_bytes / 3 < on_gpu.peak_bytes < on_cpu.peak_bytes * 2
    if name in PEAKS:
        assert on_gpu.peak_bytes == pytest.approx(PEAKS[name], rel=0.01)


def test_a_convolution_has_a_workspace_as_large_as_its_operands():
    args = {"in_channels": 64, "out_channels": 8, "kernel_size": 1, "bias": False}
    settings = {
        "model": {"factory": "torch.nn:Conv2d", "args": args},
        "example": [{"shape": [64, 32, 32]}, NUMBERS[1]],
        "training": {"batch_size": 16},
    }
    operands, output = 4 * (16 * 64 * 32 * 32 + 8 * 64), 4 * 16 * 8 * 32 * 32
    assert report_of(settings, mode="inference", device="cuda").peak_bytes == 2 * operands + output


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["resnet-18", "bi-lstm", "gpt-2", "llama"])
def test_the_emulation_against_a_real_gpu(name):
    if name in ("gpt-2", "llama"):
        pytest.importorskip("transformers")
    run = settings_of(name, {"batch_size": 128, "precision": "bf16"})
    report = report_of(run, device="cuda", verify=True)
    print(f"{name}: predicted {report.peak_bytes:,} bytes, measured {report.measured_peak_bytes:,}")
    assert report.peak_bytes == pytest.approx(report.measured_peak_bytes, rel=0.15)
