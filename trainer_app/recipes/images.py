"""Labelled images: a folder of class folders, or scikit-learn's digits."""

import math
import os

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Dataset

from trainer_app.errors import Failed, Refused
from trainer_app.recipes.checks import check_count, check_flag, import_extra
from trainer_app.recipes.files import locate, visible_entries, walk
from trainer_app.recipes.split import Split

EXTENSIONS = tuple(".avif .bmp .gif .jfif .jpeg .jpg .pbm .pgm .png .ppm .tif .tiff .webp".split())  # noqa: SIM905
MAX_TURN = math.radians(10)
MAX_ZOOM = 0.1
MAX_SHIFT = 0.06
"""Of the image's side."""


class Digits:
    """The 1,797 handwritten digits of 8 × 8 pixels that come with scikit-learn, in order of class."""

    natural_size = 8

    def __init__(self) -> None:
        digits = import_extra("sklearn.datasets", "images").load_digits()
        order = np.argsort(digits.target, kind="stable")
        self.classes = [str(name) for name in digits.target_names]
        self.labels = digits.target[order]
        self.pixels = torch.from_numpy(digits.images[order] / 16).float()

    def read(self, position: int, size: int) -> Tensor:
        return F.interpolate(self.pixels[position].expand(1, 3, -1, -1), size, mode="bilinear")[0]


class ClassFolders:
    """The images below `path/CLASS/`, in order of class."""

    natural_size = 32

    def __init__(self, path: str | os.PathLike[str]) -> None:
        import_extra("PIL.Image", "images")
        root = locate(path)
        folders = (
            [entry for entry in visible_entries(root) if entry.is_dir()]
            if os.path.isdir(root)
            else []
        )
        self.classes = [folder.name for folder in folders]
        if len(folders) < 2:
            raise Refused(
                f"data.path={path} has {len(folders)} of the 2 or more class folders that are needed.\n"
                "Point it at a folder that holds one folder per class, as in PATH/cat/1.jpg and PATH/dog/1.jpg."
            )
        names = {name.lower() for name in self.classes}
        if "train" in names and names <= {"train", "val", "valid", "validation", "test"}:
            raise Refused(
                f"data.path={path} holds {', '.join(self.classes)}, which are splits and not classes.\n"
                "Point it at the train folder, from which val and test images are then held out."
            )
        by_class = [_images_in(folder.path) for folder in folders]
        self.labels = np.repeat(np.arange(len(folders)), [len(files) for files in by_class])
        self.files = np.concatenate(by_class)

    def read(self, position: int, size: int) -> Tensor:
        from PIL import Image

        file = os.fsdecode(self.files[position])
        try:
            return read_image(file, size)
        except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
            raise Failed(
                f"cannot read the image {file}: {error}.\nReplace the file, or remove it."
            ) from error


def _images_in(folder: str) -> np.ndarray:
    files = [os.fsencode(file) for file in walk(folder) if file.lower().endswith(EXTENSIONS)]
    if not files:
        raise Refused(
            f"data.path: the class folder {folder} has no image.\nRemove it, or add {' '.join(EXTENSIONS)}."
        )
    return np.array(files)


def read_image(file: str, size: int) -> Tensor:
    """The upright central square of an image, as RGB from 0 to 1. What is transparent becomes white."""
    from PIL import Image, ImageOps

    with Image.open(file) as opened:
        opened.draft(
            None, (2 * size, 2 * size)
        )  # A large JPEG decodes much faster at a lower scale.
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip.
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    square = ImageOps.fit(image.convert("RGB"), (size, size), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(square)).permute(2, 0, 1).float() / 255


def distort(image: Tensor, flip: bool) -> Tensor:
    """Turn, zoom and shift an image a little, by torch's global generator."""
    turn, zoom, right, down, mirror = (torch.rand(5) * 2 - 1).tolist()
    cos, sin = ((1 + MAX_ZOOM * zoom) * f(MAX_TURN * turn) for f in (math.cos, math.sin))
    side = -1 if flip and mirror < 0 else 1
    rows = [[side * cos, -sin, 2 * MAX_SHIFT * right], [side * sin, cos, 2 * MAX_SHIFT * down]]
    grid = F.affine_grid(
        torch.tensor([rows], dtype=image.dtype), [1, *image.shape], align_corners=False
    )
    return F.grid_sample(image[None], grid, padding_mode="border", align_corners=False)[0]


class LabelledImages(Dataset[tuple[Tensor, int]]):
    """Samples of a (3, size, size) image from -1 to 1, and its index in `classes`."""

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        split: str = "train",
        image_size: int | None = None,
        augment: bool = True,
        flip: bool = False,
        val_fraction: float = 0.15,
        test_fraction: float = 0.1,
        max_held_out: int | None = 10_000,
    ) -> None:
        check_flag("data.augment", augment)
        check_flag("data.flip", flip)
        self.source = Digits() if path is None else ClassFolders(path)
        self.size = self.source.natural_size if image_size is None else image_size
        check_count("data.image_size", self.size)
        self.classes = self.source.classes
        self.augment, self.flip = augment and split == "train", flip
        total = len(self.source.labels)
        found = f"data.path={path} has {total} images"
        self.positions = Split(split, total, val_fraction, test_fraction, max_held_out, found)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        position = self.positions[index]
        try:
            image = self.source.read(position, self.size)
        except Failed as error:
            raise Failed(f"Sample {index} of the {self.positions.name} split: {error}") from error
        if self.augment:
            image = distort(image, self.flip)
        return image * 2 - 1, int(self.source.labels[position])
