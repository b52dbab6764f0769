"""The workloads of `make gpu`. Each has a realistic size for a GPU, and a small one for a CPU."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from benchmarks.gpu.models import Bert, Llama, Translator, Vit
from tests.memory import zoo
from tests.memory.published_runs import Gpt2

_DISTINCT_EXAMPLES = 8


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    example: Callable[[], tuple | dict]
    batch_size: int
    precision: str = "fp32"
    recomputes: bool = False


def _sentence(length: int) -> tuple:
    return zoo.tokens(length), torch.randint(10, ())


def _text(length: int) -> dict:
    return {"tokens": zoo.tokens(length), "labels": zoo.tokens(length)}


def _segmented(side: int) -> tuple:
    return torch.randn(3, side, side), torch.randint(10, (side, side))


def cases(device: str) -> dict[str, Case]:
    def size(on_gpu: int, on_cpu: int) -> int:
        return on_gpu if device == "cuda" else on_cpu

    image = zoo.labelled(3, size(224, 64), size(224, 64))
    words, depth, length = size(32000, 500), size(12, 2), size(1024, 32)
    lstm = {"hidden": size(1024, 64), "num_layers": 3, "bidirectional": True}
    return {
        "small mlp": Case(zoo.mlp, zoo.labelled(128), 64),
        "mlp": Case(partial(zoo.mlp, size(4096, 256), 12), zoo.labelled(128), size(8192, 256)),
        "resnet-50": Case(
            partial(zoo.resnet, (3, 4, 6, 3), size(64, 8), True), image, size(128, 4), "bf16"
        ),
        "mobilenet": Case(zoo.mobile_net, image, size(256, 8)),
        "u-net": Case(
            partial(zoo.UNet, size(64, 8)), partial(_segmented, size(256, 32)), size(16, 4)
        ),
        "bi-lstm": Case(
            partial(zoo.Recurrent, **lstm), partial(_sentence, length // 4), size(64, 16)
        ),
        "transformer": Case(
            partial(Translator, words, size(512, 64), depth // 2),
            partial(_text, length // 4),
            size(32, 8),
        ),
        "bert-base": Case(
            partial(Bert, words, size(768, 64), depth),
            partial(_sentence, length // 2),
            size(32, 8),
            "fp16",
        ),
        "vit-base": Case(partial(Vit, size(768, 64), depth), image, size(64, 8), "bf16"),
        "gpt-2": Case(
            partial(Gpt2, size(50304, 500), size(768, 48), length),
            partial(_text, length),
            4,
            "bf16",
        ),
        "llama-370m": Case(
            partial(Llama, words, size(1024, 128), 2 * depth),
            partial(_text, 2 * length),
            4,
            "bf16",
            recomputes=True,
        ),
    }


def model(name: str, device: str) -> nn.Module:
    torch.manual_seed(0)
    return cases(device)[name].build()


class Examples(torch.utils.data.Dataset):
    """A case's data for so many steps. A few examples repeat, so that it takes no memory."""

    def __init__(self, name: str, device: str, steps: int) -> None:
        torch.manual_seed(0)
        case = cases(device)[name]
        self._distinct = [case.example() for _ in range(_DISTINCT_EXAMPLES)]
        self._length = steps * case.batch_size

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple | dict:
        return self._distinct[index % _DISTINCT_EXAMPLES]


def run_file(name: str, device: str, steps: int) -> dict:
    """Return the settings with which dlctl trains a case."""
    case, args = cases(device)[name], {"name": name, "device": device}
    train = {"factory": f"{__name__}:Examples", "args": args | {"steps": steps}}
    training = {"batch_size": case.batch_size, "precision": case.precision, "device": device}
    return {
        "model": {"factory": f"{__name__}:model", "args": args},
        "data": {"train": train, "shuffle": False},
        "training": training | {"threads": torch.get_num_threads()},  # as in plain PyTorch
        "cache": {"default": "none" if case.recomputes else "device"},
    }
