"""A residual network that treats each image alone and draws no random numbers, so any layout trains it alike."""

import math

from torch import Tensor, nn
from torch.nn import functional as F


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False),
        nn.GroupNorm(math.gcd(4, outputs), outputs),
    )


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = _convolution(inputs, outputs, 3, stride)
        self.second = _convolution(outputs, outputs, 3)
        self.shortcut = (
            nn.Identity()
            if (inputs, stride) == (outputs, 1)
            else _convolution(inputs, outputs, 1, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(self.shortcut(x) + self.second(F.gelu(self.first(x))))


class ResNet(nn.Module):
    """One stage per width, each after the first at half the resolution. It takes images of any size."""

    def __init__(self, widths: list[int], blocks: int) -> None:
        super().__init__()
        self.features = widths[-1]
        self.stem = _convolution(3, widths[0], 3)
        self.stages = nn.Sequential()
        for number, (inputs, outputs) in enumerate(zip([widths[0], *widths], widths, strict=False)):
            rest = (Residual(outputs, outputs, 1) for _ in range(blocks - 1))
            self.stages.append(nn.Sequential(Residual(inputs, outputs, 2 if number else 1), *rest))
        self.head: nn.Module = nn.Identity()

    def add_head(self, classes: int) -> None:
        """The head starts at zero, so it does not depend on the random state at the time when it is added."""
        like = next(self.parameters())
        head = nn.Linear(self.features, classes, device=like.device, dtype=like.dtype)
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
        self.head = head

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.stages(F.gelu(self.stem(images))).mean(dim=(2, 3)))
