"""One file for the model and its data, which seeds torch when it is imported."""

import torch
from frozen import build  # noqa: F401
from sets import points  # noqa: F401

torch.manual_seed(42)
