"""Makes a data set of one split of labelled images."""

import os

from torch import Tensor
from torch.utils.data import Dataset

from trainer_app.errors import Failed
from trainer_app.recipes.common.checks import check_count, check_flag
from trainer_app.recipes.common.split import Split
from trainer_app.recipes.images.augmentation import distort
from trainer_app.recipes.images.sources import ClassFolders, Digits


class LabelledImages(Dataset[tuple[Tensor, int]]):
    """Samples of an image, shaped (3, size, size) and from -1 to 1, and its index in `classes`.

    `path` is a folder of class folders. Without it, the images are scikit-learn's digits. Only the
    train split is augmented.
    """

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
        self.source: Digits | ClassFolders
        if path is None:
            self.source = Digits()
        else:
            self.source = ClassFolders(path)
        if image_size is None:
            image_size = self.source.natural_size
        check_count("data.image_size", image_size)
        self.size = image_size
        self.classes = self.source.classes
        self.augment = augment and split == "train"
        self.flip = flip
        total = len(self.source.labels)
        summary = f"data.path={path} has {total} images"
        self.positions = Split(split, total, val_fraction, test_fraction, max_held_out, summary)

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
