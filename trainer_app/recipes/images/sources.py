"""Reads labelled images from a folder of class folders, or from scikit-learn's digits.

Both sources have `classes`, a `labels` array in order of class, a `natural_size` and `read`.
"""

import os

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from trainer_app.errors import Failed, Refused
from trainer_app.recipes.common.checks import import_extra
from trainer_app.recipes.common.files import locate, visible_entries, walk

EXTENSIONS = (
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pbm",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
)
_SPLIT_NAMES = {"train", "val", "valid", "validation", "test"}


class Digits:
    """The 1,797 handwritten digits of 8 × 8 pixels that come with scikit-learn."""

    natural_size = 8

    def __init__(self) -> None:
        digits = import_extra("sklearn.datasets", "images").load_digits()
        order = np.argsort(digits.target, kind="stable")
        self.classes = [str(name) for name in digits.target_names]
        self.labels = digits.target[order]
        self.pixels = torch.from_numpy(digits.images[order] / 16).float()

    def read(self, position: int, size: int) -> Tensor:
        """Returns an image shaped (3, size, size), with values from 0 to 1."""
        batch_of_one = self.pixels[position].expand(1, 3, -1, -1)
        return F.interpolate(batch_of_one, size, mode="bilinear")[0]


class ClassFolders:
    """The images below `path/CLASS/`, for each folder CLASS."""

    natural_size = 32

    def __init__(self, path: str | os.PathLike[str]) -> None:
        import_extra("PIL.Image", "images")
        root = locate(path)
        folders = []
        if os.path.isdir(root):
            folders = [entry for entry in visible_entries(root) if entry.is_dir()]
        self.classes = [folder.name for folder in folders]
        _check_classes(self.classes, path)
        files_by_class = [_images_in(folder.path) for folder in folders]
        class_sizes = [len(files) for files in files_by_class]
        self.labels = np.repeat(np.arange(len(folders)), class_sizes)
        self.files = np.concatenate(files_by_class)

    def read(self, position: int, size: int) -> Tensor:
        """Returns an image shaped (3, size, size), with values from 0 to 1."""
        from PIL import Image

        file = os.fsdecode(self.files[position])
        try:
            return read_image(file, size)
        except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
            raise Failed(
                f"cannot read the image {file}: {error}.\nReplace the file, or remove it."
            ) from error


def read_image(file: str, size: int) -> Tensor:
    """Returns the upright central square of an image, as RGB from 0 to 1.

    What is transparent becomes white.
    """
    from PIL import Image, ImageOps

    with Image.open(file) as opened:
        # A large JPEG decodes much faster at a lower scale.
        opened.draft(None, (2 * size, 2 * size))
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I"):  # This is 16-bit grey, which convert() would clip.
        eight_bit = (np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8)
        image = Image.fromarray(eight_bit)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    square = ImageOps.fit(image.convert("RGB"), (size, size), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(square)).permute(2, 0, 1).float() / 255


def _check_classes(classes: list[str], path: str | os.PathLike[str]) -> None:
    """Refuses fewer than two class folders, and folders that are a data set's splits."""
    if len(classes) < 2:
        raise Refused(
            f"data.path={path} has {len(classes)} of the 2 or more class folders that are needed.\n"
            "Point it at a folder that holds one folder per class, "
            "as in PATH/cat/1.jpg and PATH/dog/1.jpg."
        )
    names = {name.lower() for name in classes}
    if "train" in names and names <= _SPLIT_NAMES:
        raise Refused(
            f"data.path={path} holds {', '.join(classes)}, which are splits and not classes.\n"
            "Point it at the train folder, from which val and test images are then held out."
        )


def _images_in(folder: str) -> np.ndarray:
    """Returns the paths of the images below a class folder, as an array of bytes."""
    files = [os.fsencode(file) for file in walk(folder) if file.lower().endswith(EXTENSIONS)]
    if not files:
        raise Refused(
            f"data.path: the class folder {folder} has no image.\n"
            f"Remove it, or add {' '.join(EXTENSIONS)}."
        )
    return np.array(files)
