"""Trains a GPT to predict the next byte or token."""

import sys
import textwrap

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.nn import functional as F

from trainer_app.errors import Refused
from trainer_app.recipes.common.by_source import log_mixed_loss
from trainer_app.recipes.common.checks import check_count, check_flag, check_number
from trainer_app.recipes.common.optimization import check_optimization, language_model_optimizers
from trainer_app.recipes.gpt.transformer import VOCABULARY, Transformer

Batch = tuple[Tensor, Tensor]
"""The tokens and the token after each of them, both shaped (samples, positions)."""

PROMPT = b"The "  # how the text begins that is generated after training


class GPT(pl.LightningModule):
    """Trains a `Transformer` on pairs of tokens and next tokens. Losses are in nats per token.

    With the default `vocab_size`, the tokens are bytes.
    """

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
        vocab_size: int = VOCABULARY,
    ) -> None:
        super().__init__()
        check_count("model.layers", layers)
        check_count("model.width", width)
        check_count("model.heads", heads)
        check_count("model.context", context)
        check_count("model.vocab_size", vocab_size)
        if width % heads:
            raise Refused(
                f"model.width={width} is not a multiple of model.heads={heads}.\n"
                "Change one of them."
            )
        check_number("model.dropout", dropout, below=1)
        check_flag("model.activation_checkpointing", activation_checkpointing)
        check_count("model.sample_bytes", sample_bytes, least=0)
        check_optimization(lr, weight_decay, warmup_steps)
        self.save_hyperparameters()
        self.net = Transformer(
            layers, width, heads, context, dropout, activation_checkpointing, vocab_size
        )

    def forward(self, tokens: Tensor) -> Tensor:
        """Returns the logits of the token after each of the given ones."""
        if tokens.size(1) > self.net.context:
            raise Refused(
                f"The samples have {tokens.size(1)} tokens, "
                f"more than model.context={self.net.context}.\n"
                "Raise model.context, or lower data.context."
            )
        return self.net(tokens)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor | int]:
        """Returns the mean loss, and as its weight the number of tokens that the mean is over."""
        _, targets = batch
        return {"loss": self._step(batch, "train"), "weight": targets.numel()}

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Logs `val/loss`."""
        self._step(batch, "val")

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Logs `test/loss`."""
        self._step(batch, "test")

    def on_validation_epoch_end(self) -> None:
        """Logs `val/loss` over the sources of a mixture."""
        log_mixed_loss(self, "val", self.trainer.val_dataloaders)

    def on_test_epoch_end(self) -> None:
        """Logs `test/loss` over the sources of a mixture."""
        log_mixed_loss(self, "test", self.trainer.test_dataloaders)

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Returns each sample's mean loss."""
        _, targets = batch
        return self._loss(batch, reduction="none").view_as(targets).mean(dim=1)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """Returns AdamW with a warm-up and a cosine decay."""
        return language_model_optimizers(self)

    def on_train_end(self) -> None:
        """Prints `sample_bytes` of generated text, if the tokens are bytes."""
        if self.hparams.get("vocab_size", VOCABULARY) != VOCABULARY:
            return
        if not self.trainer.is_global_zero or not self.hparams["sample_bytes"]:
            return
        generated = self.net.generate(PROMPT, self.hparams["sample_bytes"])
        text = printable(PROMPT + generated).strip()
        quoted = textwrap.indent(text, "  | ", predicate=lambda line: True)  # empty lines too
        self.print(f"A sample of what the model learned:\n{quoted}")

    def _step(self, batch: Batch, split: str) -> Tensor:
        """Logs and returns the batch's mean loss."""
        tokens, _ = batch
        loss = self._loss(batch)
        self.log(f"{split}/loss", loss, prog_bar=True, batch_size=len(tokens))
        return loss

    def _loss(self, batch: Batch, reduction: str = "mean") -> Tensor:
        """Returns the cross entropy, which is computed in float32 or a wider type."""
        tokens, targets = batch
        logits = self(tokens).flatten(0, 1)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return F.cross_entropy(logits, targets.flatten(), reduction=reduction)


def printable(raw: bytes) -> str:
    """Returns the bytes as text, with "?" for what a terminal would act on or could not encode."""
    text = raw.decode(errors="replace").replace("\r\n", "\n")
    text = "".join(map(_harmless, text))
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, errors="replace").decode(encoding)


def _harmless(character: str) -> str:
    if character.isprintable() or character in "\n\t":
        return character
    return "?"
