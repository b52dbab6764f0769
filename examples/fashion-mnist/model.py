"""An MLP that classifies 28 × 28 images."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn


class Classifier(nn.Module):
    def __init__(self, hidden: Sequence[int] = (512, 256)) -> None:
        super().__init__()
        widths = [28 * 28, *hidden]
        self.blocks = nn.Sequential(
            *(
                nn.Sequential(nn.Linear(before, after), nn.ReLU())
                for before, after in pairwise(widths)
            )
        )
        self.head = nn.Linear(widths[-1], 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(images.flatten(1)))
