"""Fine-tunes a Hugging Face causal language model."""

import shutil
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.nn import functional as F

from trainer_app.errors import Refused
from trainer_app.recipes.checks import check_flag, check_number
from trainer_app.recipes.documents import IGNORED
from trainer_app.recipes.hub import from_pretrained
from trainer_app.recipes.optimization import check_optimization, language_model_optimizers
from trainer_app.transfer import count_on_host

Batch = dict[str, Tensor]


class CausalLM(pl.LightningModule):
    """Trains on `input_ids`, `attention_mask` and unshifted `labels`. Losses are in nats per labelled token."""

    def __init__(
        self,
        pretrained: str = "distilbert/distilgpt2",
        dropout: float | None = None,
        activation_checkpointing: bool = False,
        lr: float = 5e-5,
        weight_decay: float = 0.01,
        warmup_steps: int | None = None,
    ) -> None:
        super().__init__()
        check_flag("model.activation_checkpointing", activation_checkpointing)
        check_optimization(lr, weight_decay, warmup_steps)
        if dropout is not None:
            check_number("model.dropout", dropout, below=1)
        self.save_hyperparameters()
        config = from_pretrained("AutoConfig", "model.pretrained", pretrained)
        if dropout is not None:
            _set_dropout(config.get_text_config(), dropout)
        self.tokenizer = from_pretrained("AutoTokenizer", "model.pretrained", pretrained)
        # It loads in eval mode, and in the precision in which it was saved, where small updates may round to nothing.
        self.net = (
            from_pretrained("AutoModelForCausalLM", "model.pretrained", pretrained, config=config)
            .float()
            .train()
        )
        if activation_checkpointing:
            self.net.gradient_checkpointing_enable(
                gradient_checkpointing_kwargs={"use_reentrant": False}
            )
        self.context: int | None = getattr(
            config.get_text_config(), "max_position_embeddings", None
        )

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        if self.context is not None and 0 < self.context < input_ids.size(1):
            raise Refused(
                f"A sample has {input_ids.size(1)} tokens, but {self.hparams['pretrained']} takes {self.context}.\n"
                f"Lower data.passage_bytes: {self.context - 3} fits whatever the text."
            )
        return self.net(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits

    def _sums(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each sample's summed loss, and the number of tokens in that sum."""
        logits = self(batch["input_ids"], batch.get("attention_mask")).flatten(0, 1)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        # Shifting the labels spares a copy of the logits, the largest tensor of the step.
        targets = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)
        losses = F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORED, reduction="none")
        return losses.view_as(targets).sum(dim=1), (targets != IGNORED).sum(dim=1)

    def _step(self, batch: Batch, split: str) -> dict[str, Any]:
        sums, counts = self._sums(batch)
        tokens: Any = counts.sum()  # Stays a tensor, so that the host does not wait for the device.
        loss = sums.sum() / tokens.clamp(min=1)
        self.log(f"{split}/loss", loss, prog_bar=True, batch_size=tokens)
        return {"loss": loss, "weight": count_on_host(_predicted, batch["labels"], tokens)}

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        return self._step(batch, "train")

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._step(batch, "val")

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._step(batch, "test")

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Each sample's mean loss."""
        sums, counts = self._sums(batch)
        return sums / counts.clamp(min=1)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return language_model_optimizers(self)

    def on_train_end(self) -> None:
        if not self.trainer.is_global_zero:
            return
        folder = Path(self.trainer.default_root_dir) / "model"
        partial = folder.with_name("model.partial")  # So that model/ is never half written.
        shutil.rmtree(partial, ignore_errors=True)
        self.net.save_pretrained(partial)
        self.tokenizer.save_pretrained(partial)
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
        self.print(f"The model and its tokenizer are in {folder}, for from_pretrained.")


def _predicted(labels: Tensor) -> Tensor:
    return (labels[:, 1:] != IGNORED).sum()


def _set_dropout(config: Any, rate: float) -> None:
    """Each architecture has its own names for the rates: attn_pdrop, hidden_dropout_prob, attention_dropout..."""
    for name, value in config.to_dict().items():
        if ("dropout" in name or name.endswith("pdrop")) and type(value) in (int, float):
            setattr(config, name, float(rate))
