"""These small MLPs have a peak whose bytes by memory type can be derived from formulas."""

from torch import nn

from tests.memory.reports import NUMBERS, report_of

SCALARS = 64  # bytes of losses, counts and step numbers, which the formulas leave out
WIDE, WIDE_HEAD = 4 * (1001 * 2000 + 2001 * 10), 4 * 2001 * 10


def dense(widths, frozen=0):
    model = nn.Sequential(*map(nn.Linear, widths, widths[1:]))
    model[:frozen].requires_grad_(False)
    return model


def run_file(widths, batch_size, optimizer="SGD", frozen=0, **others):
    return {
        "model": {
            "factory": "tests.memory.mlp_formulas:dense",
            "args": {"widths": widths, "frozen": frozen},
        },
        "example": [{"shape": widths[:1]}, NUMBERS[1]],
        "optimizer": {"factory": f"torch.optim:{optimizer}"},
        "training": {"batch_size": batch_size},
        **others,
    }


# Each case has a run file, a mode, and the bytes of the memory types that are not zero.
CASES = {
    # The input and both outputs are live while the last layer runs.
    "inference": (
        run_file([10, 20, 27], 100),
        "inference",
        {"parameters": 3148, "activations": 100 * (40 + 80 + 108)},
    ),
    # log_softmax's backward reads its own output and the loss's gradient, and makes a gradient.
    # The batch and the first layer's output are saved for later.
    "peak in the backward pass": (
        run_file([10, 20, 27], 1000),
        "training",
        {
            "parameters": 3148,
            "activations": 1000 * (40 + 8 + 80),
            "cached_variable": 1000 * 108,
            "activation_gradients": 1000 * 2 * 108,
        },
    ),
    # This is like the last case, but of three outputs of 80 bytes only the segment's last is saved.
    "a recomputed segment": (
        run_file([10, 20, 20, 20, 500], 1000, cache={"layers": {"0-2": "none"}}),
        "training",
        {
            "parameters": 4 * (11 * 20 + 2 * 21 * 20 + 21 * 500),
            "activations": 1000 * (40 + 8 + 80),
            "cached_variable": 1000 * 2000,
            "activation_gradients": 1000 * 2 * 2000,
        },
    ),
    # Adam makes sqrt(v) and its quotient for the largest tensor.
    "peak in the update": (
        run_file([1000, 2000, 10], 2, "Adam"),
        "training",
        {
            "parameters": WIDE,
            "parameter_gradients": WIDE,
            "updater_state": 2 * WIDE,
            "working_fixed": 2 * 4 * 1000 * 2000,
            "activations": 2 * 4008,
        },
    ),
    "the same, first layer frozen": (
        run_file([1000, 2000, 10], 2, "Adam", frozen=1),
        "training",
        {
            "parameters": WIDE,
            "parameter_gradients": WIDE_HEAD,
            "updater_state": 2 * WIDE_HEAD,
            "working_fixed": 2 * 4 * 2000 * 10,
            "activations": 2 * 4008,
        },
    ),
}


def compare(name):
    """Return the expected and the reported bytes of each memory type."""
    settings, mode, expected = CASES[name]
    reported = report_of(settings, mode=mode).by_type
    return {kind: (expected.get(kind, 0), size) for kind, size in reported.items()}
