"""These models do things that are hard to trace. Each takes 64 numbers and gives 10 scores."""

import copy

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


class Wrapper(nn.Module):
    """Two linear layers around the function `middle`, which may use the modules in `parts`."""

    def __init__(self, middle, width=256, **parts):
        super().__init__()
        self.first, self.last = nn.Linear(64, width), nn.Linear(width, 10)
        self.middle = middle
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.last(self.middle(self, self.first(x)))


def checks_for_nan(model, x):
    assert not x.isnan().any()
    assert x.isfinite().all()
    print(x, x.mean().item())
    return x.relu()


def through_numpy(model, x):
    return x * torch.tensor(x.detach().numpy() > 0)


def slices_by_value(model, x):
    return functional.pad(x[:, : int(x.argmax() % 2) + 255], (0, 1))[:, :256].sin()


def into_a_given_tensor(model, x):
    return x * torch.sigmoid(x.detach(), out=torch.empty(0))


def one_hot(model, x):
    return x * functional.one_hot(x.argmax(1), 256)


def tied():
    first, second = nn.Linear(256, 256), nn.Linear(256, 256)
    second.weight = first.weight
    return Wrapper(lambda model, x: model.b(model.a(x).relu()), a=first, b=second)


def copied():
    layer = nn.Linear(256, 256)
    nn.init.trunc_normal_(layer.weight)
    nn.init.orthogonal_(layer.weight)
    return Wrapper(lambda m, x: m.stack(x), stack=nn.Sequential(layer, copy.deepcopy(layer)))


def with_part(part):
    return Wrapper(lambda model, x: model.part(x), part=part)


def sparse():
    table = nn.Embedding(5000, 256, sparse=True)
    return Wrapper(lambda model, x: x + model.table(torch.arange(len(x))), table=table)


def penalised(model, x):
    inner = model.part(x).tanh()
    (slope,) = torch.autograd.grad(inner.sum(), x, create_graph=True)
    return inner + slope.square()


def each_column(model, x):
    """Autograd adds each slice's gradient to one tensor, in place."""
    wide = x.repeat(1, 16).unflatten(1, (16, 256)).sin()
    return sum(wide[:, column] for column in range(16))


def with_loss(loss):
    """Use a loss whose result keeps a storage as large as its input."""
    return Wrapper(lambda model, x: x * loss(x.sigmoid(), torch.zeros_like(x)))


def patches(model, x):
    return x + functional.unfold(x.view(-1, 1, 16, 16), 3, padding=1).mean(1)


def aligned(model, x):
    scores = x.view(-1, 32, 8).log_softmax(2).transpose(0, 1)
    labels = torch.ones(len(x), 10, dtype=torch.int64)
    return x * functional.ctc_loss(scores, labels, [32] * len(x), [10] * len(x))


def grouped(model, x):
    ends = torch.tensor([len(x) // 2, len(x)], dtype=torch.int32)
    return functional.grouped_mm(x, model.experts, offs=ends)


def complex_product(model, x):
    """The backward pass of a complex product copies the conjugate of each factor."""
    wide = torch.view_as_complex(x.repeat(1, 8).unflatten(1, (-1, 2)))
    return (wide * wide.conj().sin() * 2).imag[:, :256]


def mapped(model, x):
    return torch.func.vmap(lambda row: (row.repeat(8) * 2).sin().view(8, -1).sum(0))(x)


class ReadsMask(nn.Linear):
    def forward(self, x, mask):
        counts = [int(mask.repeat(1024).sum().long()) for _ in range(4)]
        return super().forward(x).sin() * sum(counts)


def masked():
    """Return a model whose masks use most of a trace's compute budget for one forward pass."""
    return Wrapper(lambda model, x: model.part(x, torch.ones(1000)), part=ReadsMask(256, 256))


def padded_encoder():
    """Return a model that turns its batch into a nested tensor in inference."""

    def encode(model, x):
        padding = torch.arange(16).expand(len(x), 16) > 13
        return model.part(x.view(-1, 16, 16), src_key_padding_mask=padding).flatten(1)

    layer = nn.TransformerEncoderLayer(16, 2, 128, batch_first=True)
    return Wrapper(encode, part=nn.TransformerEncoder(layer, 1))


def self_attention(**options):
    """Return a model whose attention is one fused kernel in inference."""

    def attend(model, x):
        words = x.view(-1, 64, 4)
        return model.part(words, words, words, **options)[0].flatten(1)

    return Wrapper(attend, part=nn.MultiheadAttention(4, 2, batch_first=True))


class Once(nn.Linear):
    def forward(self, x):
        assert torch._C._current_autograd_node() is None, "this layer cannot run again"
        return super().forward(x).sin().cos()


MODELS = {
    "each column": lambda: Wrapper(each_column),
    "mean squared error": lambda: with_loss(functional.mse_loss),
    "binary cross entropy": lambda: with_loss(functional.binary_cross_entropy),
    "patches": lambda: Wrapper(patches),
    "ctc": lambda: Wrapper(aligned),
    "checks for nan": lambda: Wrapper(checks_for_nan),
    "tied": tied,
    "copied": copied,
    "lazy": lambda: with_part(nn.Sequential(nn.LazyLinear(256), nn.LazyBatchNorm1d())),
    "double": lambda: Wrapper(
        lambda m, x: m.part(x.double()).float(), part=nn.Linear(256, 256).double()
    ),
    "unused": lambda: Wrapper(lambda model, x: x.relu(), spare=nn.Linear(256, 256)),
    "spectral norm": lambda: with_part(
        nn.utils.parametrizations.spectral_norm(nn.Linear(256, 256))
    ),
    "weight norm": lambda: with_part(nn.utils.parametrizations.weight_norm(nn.Linear(256, 256))),
    "own checkpoint": lambda: Wrapper(
        lambda m, x: checkpoint(lambda y: y.sin().cos(), x, use_reentrant=False)
    ),
    "reentrant checkpoint": lambda: Wrapper(
        lambda m, x: checkpoint(m.part, x, use_reentrant=True), part=nn.GELU()
    ),
    "second derivative": lambda: Wrapper(penalised, part=nn.Linear(256, 256)),
    "fourier": lambda: Wrapper(lambda model, x: torch.fft.irfft(torch.fft.rfft(x) * 2)),
    "complex product": lambda: Wrapper(complex_product),
    "vmap": lambda: Wrapper(mapped),
    "sorts": lambda: Wrapper(
        lambda model, x: x.sort().values + x.topk(5).values.cumsum(1).sum(1, True)
    ),
    "pairs": lambda: Wrapper(lambda model, x: (x @ x.T).softmax(1) @ x),
    "out argument": lambda: Wrapper(into_a_given_tensor),
    "one hot": lambda: Wrapper(one_hot),
    "compiled": lambda: with_part(torch.compile(nn.Linear(256, 256), backend="eager")),
    "numpy": lambda: Wrapper(through_numpy),
    "slices by value": lambda: Wrapper(slices_by_value),
    "sparse": sparse,
}
if hasattr(functional, "grouped_mm"):  # older releases lack it
    MODELS["grouped products"] = lambda: Wrapper(
        grouped, experts=nn.Parameter(torch.randn(2, 256, 256))
    )
UNTRACEABLE = ["numpy", "slices by value", "sparse"]


def build(name):
    return MODELS[name]()


def too_large_to_run():
    return Wrapper(through_numpy, ballast=nn.Linear(1 << 20, 1 << 20))


def never_twice():
    return nn.Sequential(nn.Linear(64, 256), *(Once(256, 256) for _ in range(8)))


def dropping_layers(rate):
    def some(model, x):
        for layer in model.stack:
            x = x if torch.rand([]) < rate else layer(x)
        return x

    return Wrapper(some, stack=nn.ModuleList(nn.Linear(256, 256) for _ in range(8)))


def broken():
    return __import__("a_library_that_is_missing")


def wrong_width():
    return with_part(nn.Linear(100, 256))


def from_file(path):
    model = with_part(nn.Linear(256, 256))
    model.load_state_dict(torch.load(path))
    return model


def pretrained(path):
    import transformers

    return transformers.AutoModelForSequenceClassification.from_pretrained(path, dtype="float32")


def sentences():
    lengths = [5 + index % 20 for index in range(2000)]
    lengths[1234] = 90
    return [(torch.ones(length, dtype=torch.int64), 1) for length in lengths]


def pad(examples):
    tokens, classes = zip(*examples, strict=True)
    return nn.utils.rnn.pad_sequence(tokens, batch_first=True), torch.tensor(classes)


def pad_with_lengths(examples):
    tokens, classes = pad(examples)
    return tokens, torch.tensor([len(example[0]) for example in examples]), classes


def time_major(examples):
    tokens, classes = pad(examples)
    return {"tokens": tokens.T, "classes": classes, "names": ["a"] * len(examples)}


def time_major_step(model, batch):
    return functional.cross_entropy(model(batch["tokens"].T), batch["classes"])


def twice(model, x):
    with torch.inference_mode():
        return model(torch.cat([x, x])).softmax(1)
