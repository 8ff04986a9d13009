"""The image recipe: a residual network with as many outputs as the data has classes."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from trainer_app.errors import Refused
from trainer_app.recipes.checks import check_count, check_number
from trainer_app.recipes.resnet import ResNet
from trainer_app.recipes.supervised import Supervised


class ImageClassifier(Supervised):
    """`classes` names the outputs. It is taken from the train data set's `classes`, and saved in the checkpoint."""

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
        net, loss = (
            ResNet(list(widths), blocks),
            nn.CrossEntropyLoss(label_smoothing=label_smoothing),
        )
        super().__init__(net, loss, lr=lr, weight_decay=weight_decay, warmup_steps=warmup_steps)
        self.save_hyperparameters()
        if classes is not None:
            net.add_head(len(classes))

    def setup(self, stage: str) -> None:
        if self.hparams["classes"] is not None:
            return
        datamodule = getattr(self.trainer, "datamodule", None)
        classes = (
            getattr(datamodule.train_dataloader().dataset, "classes", None) if datamodule else None
        )
        if classes is None:
            raise Refused(
                "This model takes its classes from the train data set, which has no `classes` attribute.\n"
                "Use data=images, or name them with +model.classes=[cat,dog]."
            )
        self.hparams["classes"] = [str(name) for name in classes]
        self.net.add_head(len(classes))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        ours = self.hparams["classes"]
        saved = checkpoint.get("hyper_parameters", {}).get("classes")
        if ours and saved and ours != saved:
            changed = sorted(set(map(str, ours)) ^ set(map(str, saved)))
            raise Refused(
                f"The checkpoint's {len(saved)} classes are not the {len(ours)} in data.path: "
                f"they differ in {', '.join(changed[:8]) or 'order'}.\nUse the class folders that it was trained on."
            )
