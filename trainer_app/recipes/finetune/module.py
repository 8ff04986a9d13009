"""Fine-tunes a Hugging Face causal language model."""

from collections.abc import Mapping, Sequence
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.nn import functional as F

from trainer_app.errors import Refused
from trainer_app.recipes.common.by_source import log_mixed_loss
from trainer_app.recipes.common.checks import check_flag, check_number
from trainer_app.recipes.common.hub import context_in, from_pretrained
from trainer_app.recipes.common.optimization import check_optimization, language_model_optimizers
from trainer_app.recipes.finetune.dataset import IGNORED
from trainer_app.recipes.finetune.lora import (
    BaseCheck,
    check_is_no_adapter,
    leave_base_out_of_state_dict,
    read_settings,
    with_adapters,
)
from trainer_app.recipes.finetune.saving import save_for_transformers
from trainer_app.recipes.finetune.tokenizer import load_tokenizer
from trainer_app.transfer import count_on_host, original_of

Batch = dict[str, Tensor]
"""`input_ids`, `attention_mask` and `labels`, which are not shifted against the inputs."""

Windows = Sequence[Tensor]
"""A batch of `data=tokens`: the tokens, and the token after each of them."""

PLAIN_DECODERS = ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3", "olmo2")
"""Architectures that train the same with a cache of keys and values as without one."""


class CausalLM(pl.LightningModule):
    """Trains a pretrained model to predict the next token. Losses are in nats per labelled token.

    Args:
        dropout: Replaces every dropout rate in the model's config, unless it is None.
        lora: `rank`, `alpha` and `targets`. With a rank, only LoRA adapters are trained, and the
            state dict lacks the weights of the base.
        chat_template: A Jinja file, whose template the saved tokenizer gets in place of its own.
    """

    def __init__(
        self,
        pretrained: str = "distilbert/distilgpt2",
        dropout: float | None = None,
        activation_checkpointing: bool = False,
        lr: float = 5e-5,
        weight_decay: float = 0.01,
        warmup_steps: int | None = None,
        lora: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
    ) -> None:
        super().__init__()
        check_flag("model.activation_checkpointing", activation_checkpointing)
        check_optimization(lr, weight_decay, warmup_steps)
        if dropout is not None:
            check_number("model.dropout", dropout, below=1)
        self._lora = read_settings(lora)
        self._lora_lacks_rank = self._lora is None and any((lora or {}).values())
        check_is_no_adapter(pretrained)
        self.save_hyperparameters()

        config = from_pretrained("AutoConfig", "model.pretrained", pretrained)
        if dropout is not None:
            _set_dropout(config.get_text_config(), dropout)
        self.tokenizer = load_tokenizer("model.pretrained", pretrained, chat_template)
        net = from_pretrained("AutoModelForCausalLM", "model.pretrained", pretrained, config=config)
        # It loads in eval mode, and in the precision in which it was saved, where small updates may
        # round to nothing.
        self.net = net.float().train()
        if activation_checkpointing:
            _enable_activation_checkpointing(self.net)
        if self._lora:
            self.base_check = BaseCheck(self.net, pretrained)
            self.net = with_adapters(self.net, self._lora, pretrained).train()
            leave_base_out_of_state_dict(self)
        self.context = context_in(config)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Returns the logits of the token after each of the given ones."""
        if self.context is not None and self.context < input_ids.size(1):
            raise Refused(
                f"A sample has {input_ids.size(1)} tokens, "
                f"but {self.hparams['pretrained']} takes {self.context}.\n"
                f"Lower data.passage_bytes: {self.context - 3} fits whatever the text. "
                "For conversations, lower data.max_tokens."
            )
        # Given neither a mask nor a cache, Transformers would read the positions on the host.
        use_cache = attention_mask is None and not input_ids.is_cpu and self._can_spare_the_wait()
        output = self.net(input_ids=input_ids, attention_mask=attention_mask, use_cache=use_cache)
        return output.logits

    def training_step(self, batch: Batch | Windows, batch_idx: int) -> dict[str, Any]:
        """Returns the mean loss, and as its weight the number of tokens that the mean is over."""
        return self._step(batch, "train")

    def validation_step(
        self, batch: Batch | Windows, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Logs `val/loss`."""
        self._step(batch, "val")

    def test_step(self, batch: Batch | Windows, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Logs `test/loss`."""
        self._step(batch, "test")

    def on_validation_epoch_end(self) -> None:
        """Logs `val/loss` over the sources of a mixture."""
        log_mixed_loss(self, "val", self.trainer.val_dataloaders)

    def on_test_epoch_end(self) -> None:
        """Logs `test/loss` over the sources of a mixture."""
        log_mixed_loss(self, "test", self.trainer.test_dataloaders)

    def predict_step(
        self, batch: Batch | Windows, batch_idx: int, dataloader_idx: int = 0
    ) -> Tensor:
        """Returns each sample's mean loss."""
        loss_sums, token_counts = self._losses_by_sample(batch)
        return loss_sums / token_counts.clamp(min=1)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """Returns AdamW with a warm-up and a cosine decay."""
        return language_model_optimizers(self)

    def on_train_end(self) -> None:
        """Writes the model or its adapter, and its tokenizer, to `model/` in the run's folder."""
        has_lora = self._lora is not None
        folder = save_for_transformers(self.trainer, self.net, self.tokenizer, has_lora)
        if has_lora:
            self.print(
                f"The adapter and its tokenizer are in {folder}, for from_pretrained. "
                "command=export also writes the merged model."
            )
        else:
            self.print(f"The model and its tokenizer are in {folder}, for from_pretrained.")

    def trainer_app_notes(self, samples: int | None) -> list[tuple[str, str]]:
        """Returns what the plan says of LoRA."""
        if self._lora_lacks_rank:
            return [("warning", "model.lora has no rank, so all weights are trained.\nSet one.")]
        if self._lora is None:
            return []
        adapters = [each.numel() for name, each in self.named_parameters() if ".lora_" in name]
        targets = ", ".join(self._lora.targets or ["all linear layers"])
        parts = [f"rank {self._lora.rank}", f"alpha {self._lora.alpha:g}", targets]
        parts.append(f"{sum(adapters):,} parameters in {len(adapters) // 2:,} adapters")
        return [("lora", " · ".join(parts))]

    def _mask_if_needed(self, batch: Batch) -> Tensor | None:
        """Leaves out a mask that cannot change the loss, since the host would wait to read it."""
        mask = batch.get("attention_mask")
        has_own_forward = type(self).forward is not CausalLM.forward  # which may use the mask
        if mask is None or has_own_forward or not self._can_spare_the_wait():
            return mask
        mask_on_host = original_of(mask)
        labels_on_host = original_of(batch["labels"])
        if mask_on_host is None or labels_on_host is None:
            return mask
        if _changes_a_prediction(mask_on_host, labels_on_host):
            return mask
        return None

    def _can_spare_the_wait(self) -> bool:
        """Returns whether the net keeps the host from waiting if it gets a cache and no mask."""
        config = self.net.config
        if config.model_type not in PLAIN_DECODERS or torch.compiler.is_compiling():
            return False
        if self.hparams["activation_checkpointing"]:  # which turns the cache off
            return False
        if getattr(config, "sliding_window", None):  # Its cache waits in every layer.
            return False
        return config.model_type != "gpt2" or config.pad_token_id is None  # It looks for that.

    def _step(self, batch: Batch | Windows, split: str) -> dict[str, Any]:
        """Logs the batch's mean loss, and returns it with its weight."""
        loss_sums, token_counts = self._losses_by_sample(batch)
        # The count stays a tensor, so that the CPU does not wait for the device.
        token_count: Any = token_counts.sum()
        loss = loss_sums.sum() / token_count.clamp(min=1)
        self.log(f"{split}/loss", loss, prog_bar=True, batch_size=token_count)
        if isinstance(batch, Sequence):
            return {"loss": loss, "weight": batch[1].numel()}
        weight = count_on_host(_count_targets, batch["labels"], token_count)
        return {"loss": loss, "weight": weight}

    def _losses_by_sample(self, batch: Batch | Windows) -> tuple[Tensor, Tensor]:
        """Returns each sample's summed loss, and the number of tokens in that sum."""
        if isinstance(batch, Sequence):
            tokens, targets = batch
            logits = self(tokens)
        else:
            logits = self(batch["input_ids"], self._mask_if_needed(batch))
            # Shifting the labels spares a copy of the logits, the largest tensor of the step.
            targets = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)
        logits = logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32))
        losses = F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORED, reduction="none")
        loss_sums = losses.view_as(targets).sum(dim=1)
        token_counts = (targets != IGNORED).sum(dim=1)
        return loss_sums, token_counts


def _changes_a_prediction(mask: Tensor, labels: Tensor) -> bool:
    """Returns whether any label comes after a masked token. No token sees later ones anyway."""
    if mask.shape != labels.shape:  # It says for each token which others that one sees.
        return True
    follows_masked = (mask[:, :-1] != 1).cumsum(dim=1) > 0
    return bool((follows_masked & (labels[:, 1:] != IGNORED)).any())


def _count_targets(labels: Tensor) -> Tensor:
    """Counts the labels that are predicted, which the first of a sample is not."""
    return (labels[:, 1:] != IGNORED).sum()


def _enable_activation_checkpointing(net: Any) -> None:
    if hasattr(net, "activation_checkpointing_enable"):
        net.activation_checkpointing_enable({"use_reentrant": False})
    else:  # its name in earlier releases of Transformers
        net.gradient_checkpointing_enable({"use_reentrant": False})


def _set_dropout(config: Any, rate: float) -> None:
    """Sets every dropout rate in a model's config.

    Each architecture has its own names for them, such as attn_pdrop and hidden_dropout_prob.
    """
    for name, value in config.to_dict().items():
        is_named_as_dropout = "dropout" in name or name.endswith("pdrop")
        if is_named_as_dropout and type(value) in (int, float):
            setattr(config, name, float(rate))
