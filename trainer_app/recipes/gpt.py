"""The default recipe: a GPT that predicts the next byte."""

import sys
import textwrap

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.nn import functional as F

from trainer_app.errors import Refused
from trainer_app.recipes.checks import check_count, check_flag, check_number
from trainer_app.recipes.optimization import check_optimization, language_model_optimizers
from trainer_app.recipes.transformer import Transformer

Batch = tuple[Tensor, Tensor]
PROMPT = b"The "


class GPT(pl.LightningModule):
    """Trains on pairs of bytes and next bytes. Losses are in nats per byte."""

    def __init__(
        self,
        layers: int = 2,
        width: int = 64,
        heads: int = 4,
        context: int = 64,
        dropout: float = 0.0,
        activation_checkpointing: bool = False,
        lr: float = 1e-2,
        weight_decay: float = 0.1,
        warmup_steps: int | None = None,
        sample_bytes: int = 240,
    ) -> None:
        super().__init__()
        for key, size in {
            "layers": layers,
            "width": width,
            "heads": heads,
            "context": context,
        }.items():
            check_count(f"model.{key}", size)
        if width % heads:
            raise Refused(
                f"model.width={width} is not a multiple of model.heads={heads}.\nChange one of them."
            )
        check_number("model.dropout", dropout, below=1)
        check_flag("model.activation_checkpointing", activation_checkpointing)
        check_count("model.sample_bytes", sample_bytes, least=0)
        check_optimization(lr, weight_decay, warmup_steps)
        self.save_hyperparameters()
        self.net = Transformer(layers, width, heads, context, dropout, activation_checkpointing)

    def forward(self, tokens: Tensor) -> Tensor:
        if tokens.size(1) > self.net.context:
            raise Refused(
                f"The samples have {tokens.size(1)} bytes, more than model.context={self.net.context}.\n"
                "Raise model.context, or lower data.context."
            )
        return self.net(tokens)

    def _loss(self, batch: Batch, reduction: str = "mean") -> Tensor:
        tokens, targets = batch
        logits = self(tokens).flatten(0, 1)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return F.cross_entropy(logits, targets.flatten(), reduction=reduction)

    def _step(self, batch: Batch, split: str) -> Tensor:
        loss = self._loss(batch)
        self.log(f"{split}/loss", loss, prog_bar=True, batch_size=len(batch[0]))
        return loss

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor | int]:
        return {"loss": self._step(batch, "train"), "weight": batch[1].numel()}

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._step(batch, "val")

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._step(batch, "test")

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Each sample's mean loss."""
        return self._loss(batch, reduction="none").view_as(batch[1]).mean(dim=1)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return language_model_optimizers(self)

    def on_train_end(self) -> None:
        if self.trainer.is_global_zero and self.hparams["sample_bytes"]:
            sample = printable(PROMPT + self.net.generate(PROMPT, self.hparams["sample_bytes"]))
            self.print(
                "A sample of what the model learned:\n"
                + textwrap.indent(sample.strip(), "  | ", lambda _: True)
            )


def printable(raw: bytes) -> str:
    """Text without what a terminal would act on, or could not encode."""
    text = raw.decode(errors="replace").replace("\r\n", "\n")
    text = "".join(char if char.isprintable() or char in "\n\t" else "?" for char in text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, errors="replace").decode(encoding)
