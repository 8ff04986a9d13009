"""The image recipe: a residual network that classifies labelled images."""

from trainer_app.recipes.images.augmentation import MAX_SHIFT, MAX_TURN, MAX_ZOOM, distort
from trainer_app.recipes.images.dataset import LabelledImages
from trainer_app.recipes.images.sources import EXTENSIONS, ClassFolders, Digits, read_image

__all__ = [
    "ClassFolders",
    "Digits",
    "EXTENSIONS",
    "LabelledImages",
    "MAX_SHIFT",
    "MAX_TURN",
    "MAX_ZOOM",
    "distort",
    "read_image",
]
