"""Trains a residual network with as many outputs as the data has classes."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from trainer_app.errors import Refused
from trainer_app.recipes.common.checks import check_count, check_number
from trainer_app.recipes.images.resnet import ResNet
from trainer_app.recipes.supervised.module import Supervised

_MAX_LISTED_CLASSES = 8


class ImageClassifier(Supervised):
    """Trains a `ResNet` with cross entropy.

    `classes` names the outputs. Unless it is given, it is taken from the `classes` attribute of the
    train data set. It is saved in the checkpoint.
    """

    net: ResNet

    def __init__(
        self,
        widths: Sequence[int] = (32, 64),
        blocks: int = 1,
        label_smoothing: float = 0.1,
        lr: float = 5e-3,
        weight_decay: float = 0.05,
        warmup_steps: int | None = None,
        classes: list[str] | None = None,
    ) -> None:
        if not isinstance(widths, list | tuple) or not widths:
            raise Refused(
                f"model.widths={widths!r} must be a list of channel counts, such as [32,64]."
            )
        for number, width in enumerate(widths):
            check_count(f"model.widths.{number}", width)
        check_count("model.blocks", blocks)
        check_number("model.label_smoothing", label_smoothing, below=1)
        net = ResNet(list(widths), blocks)
        loss = nn.CrossEntropyLoss(label_smoothing=label_smoothing)
        super().__init__(net, loss, lr=lr, weight_decay=weight_decay, warmup_steps=warmup_steps)
        self.save_hyperparameters()
        if classes is not None:
            net.add_head(len(classes))

    def setup(self, stage: str) -> None:
        """Takes the classes from the train data set and adds the head, unless it has them."""
        if self.hparams["classes"] is not None:
            return
        classes = None
        datamodule = getattr(self.trainer, "datamodule", None)
        if datamodule:
            classes = getattr(datamodule.train_dataloader().dataset, "classes", None)
        if classes is None:
            raise Refused(
                "This model takes its classes from the train data set, "
                "which has no `classes` attribute.\n"
                "Use data=images, or name them with +model.classes=[cat,dog]."
            )
        self.hparams["classes"] = [str(name) for name in classes]
        self.net.add_head(len(classes))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Refuses a checkpoint that was trained on other classes, or on another order of them."""
        classes = self.hparams["classes"]
        saved_classes = checkpoint.get("hyper_parameters", {}).get("classes")
        if not classes or not saved_classes or classes == saved_classes:
            return
        in_only_one = sorted(set(map(str, classes)) ^ set(map(str, saved_classes)))
        difference = ", ".join(in_only_one[:_MAX_LISTED_CLASSES]) or "order"
        raise Refused(
            f"The checkpoint's {len(saved_classes)} classes are not the {len(classes)} "
            f"in data.path: they differ in {difference}.\n"
            "Use the class folders that it was trained on."
        )
