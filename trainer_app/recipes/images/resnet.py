"""A residual network that is trained alike on any layout.

It treats each image alone, with GroupNorm in the place of BatchNorm, and draws no random numbers.
"""

import itertools
import math

from torch import Tensor, nn
from torch.nn import functional as F


class Residual(nn.Module):
    """Two 3 × 3 convolutions, and a shortcut around them."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = _normalized_convolution(inputs, outputs, kernel=3, stride=stride)
        self.second = _normalized_convolution(outputs, outputs, kernel=3)
        self.shortcut: nn.Module = nn.Identity()
        if inputs != outputs or stride != 1:
            self.shortcut = _normalized_convolution(inputs, outputs, kernel=1, stride=stride)

    def forward(self, x: Tensor) -> Tensor:
        """Returns the activated sum of the shortcut and the convolutions."""
        return F.gelu(self.shortcut(x) + self.second(F.gelu(self.first(x))))


class ResNet(nn.Module):
    """A stage of `blocks` residual blocks for each width. It takes images of any size.

    Each stage after the first halves the resolution.
    """

    def __init__(self, widths: list[int], blocks: int) -> None:
        super().__init__()
        self.features = widths[-1]
        self.stem = _normalized_convolution(3, widths[0], kernel=3)
        self.stages = nn.Sequential(_stage(widths[0], widths[0], blocks, stride=1))
        for inputs, outputs in itertools.pairwise(widths):
            self.stages.append(_stage(inputs, outputs, blocks, stride=2))
        self.head: nn.Module = nn.Identity()

    def add_head(self, classes: int) -> None:
        """Adds the linear layer that gives the logits.

        It starts at zero, so it does not depend on the random state at the time when it is added.
        """
        parameter = next(self.parameters())
        head = nn.Linear(self.features, classes, device=parameter.device, dtype=parameter.dtype)
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
        self.head = head

    def forward(self, images: Tensor) -> Tensor:
        """Returns each image's logits or, before `add_head`, its pooled features."""
        feature_maps = self.stages(F.gelu(self.stem(images)))
        return self.head(feature_maps.mean(dim=(2, 3)))


def _stage(inputs: int, outputs: int, blocks: int, stride: int) -> nn.Module:
    stage = nn.Sequential(Residual(inputs, outputs, stride))
    for _ in range(blocks - 1):
        stage.append(Residual(outputs, outputs, stride=1))
    return stage


def _normalized_convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False),
        nn.GroupNorm(math.gcd(4, outputs), outputs),
    )
