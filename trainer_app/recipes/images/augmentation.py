"""Distorts training images at random."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

MAX_TURN = math.radians(10)
MAX_ZOOM = 0.1
MAX_SHIFT = 0.06  # of the image's side


def distort(image: Tensor, flip: bool) -> Tensor:
    """Turns, zooms and shifts an image a little, and with `flip` mirrors it half of the time.

    It draws from torch's global generator.
    """
    turn, zoom, right, down, mirror = (torch.rand(5) * 2 - 1).tolist()  # each from -1 to 1
    scale = 1 + MAX_ZOOM * zoom
    cos = scale * math.cos(MAX_TURN * turn)
    sin = scale * math.sin(MAX_TURN * turn)
    x_sign = 1
    if flip and mirror < 0:
        x_sign = -1
    # The grid's coordinates run from -1 to 1, so the image's side is 2.
    matrix = [
        [x_sign * cos, -sin, 2 * MAX_SHIFT * right],
        [x_sign * sin, cos, 2 * MAX_SHIFT * down],
    ]
    theta = torch.tensor([matrix], dtype=image.dtype)
    grid = F.affine_grid(theta, [1, *image.shape], align_corners=False)
    return F.grid_sample(image[None], grid, padding_mode="border", align_corners=False)[0]
