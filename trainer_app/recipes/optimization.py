"""AdamW with a linear warm-up and a cosine decay, which every recipe trains with."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch.optim import Optimizer

from trainer_app.errors import Refused
from trainer_app.recipes.checks import check_count, check_number

WARMUP_SHARE = 0.1
FINAL_LR_SHARE = 0.1


class WarmupCosine(torch.optim.lr_scheduler.LambdaLR):
    """Rises to the optimizer's rate over `warmup_steps`, then falls to a tenth of it at `total_steps`."""

    def __init__(
        self, optimizer: Optimizer, total_steps: int, warmup_steps: int | None = None
    ) -> None:
        warmup = math.ceil(WARMUP_SHARE * total_steps) if warmup_steps is None else warmup_steps
        if warmup > total_steps:
            raise Refused(
                f"model.warmup_steps={warmup} is longer than the run, which has {total_steps} steps.\n"
                f"Lower it, train for longer, or set it to null for {WARMUP_SHARE:.0%} of the run."
            )

        # A closure stays out of the checkpoint, so a run that is continued follows its new length.
        def share(step: int) -> float:
            if step < warmup:
                return (step + 1) / warmup
            progress = min(1.0, (step - warmup) / max(1, total_steps - warmup))
            return FINAL_LR_SHARE + (1 - FINAL_LR_SHARE) * (1 + math.cos(math.pi * progress)) / 2

        super().__init__(optimizer, share)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also replace the rate that the optimizer restored, which belongs to the length at the time of saving."""
        super().load_state_dict(state_dict)
        self._last_lr = [
            lr * share(self.last_epoch)
            for lr, share in zip(self.base_lrs, self.lr_lambdas, strict=True)
        ]
        for group, lr in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = lr


def check_optimization(lr: float, weight_decay: float, warmup_steps: int | None) -> None:
    check_number("model.lr", lr)
    check_number("model.weight_decay", weight_decay)
    if warmup_steps is not None:
        check_count("model.warmup_steps", warmup_steps, least=0)


def run_length(trainer: pl.Trainer) -> int:
    """The number of optimizer steps in the whole run."""
    steps = trainer.estimated_stepping_batches
    if steps < 0 or math.isinf(steps):
        raise Refused(
            "The learning rate decays over the run, but the number of steps in this run is not known:\n"
            "it has no limit, or its data has no length. Set trainer.max_steps."
        )
    return int(steps)


def fused_where_possible(
    module: pl.LightningModule,
    adam: Callable[..., Optimizer],
    parameters: Iterable[Any],
    **options: Any,
) -> Optimizer:
    """Build Adam or AdamW, with the fused kernel on CUDA."""
    trainer = module.trainer
    # Lightning cannot clip gradients that a fused optimizer has yet to unscale.
    clips_scaled = (
        getattr(trainer.precision_plugin, "scaler", None) is not None and trainer.gradient_clip_val
    )
    real = not any(parameter.is_complex() for parameter in module.parameters())
    fused = True if module.device.type == "cuda" and real and not clips_scaled else None
    optimizer = adam(parameters, fused=fused, **options)

    # A checkpoint records the kernel of the machine that wrote it. This machine keeps its own.
    def keep_kernel(_: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
        return {
            **state,
            "param_groups": [{**group, "fused": fused} for group in state["param_groups"]],
        }

    optimizer.register_load_state_dict_pre_hook(keep_kernel)
    return optimizer


def language_model_optimizers(module: pl.LightningModule) -> OptimizerLRScheduler:
    """The recipe for transformers, from the module's `lr`, `weight_decay` and `warmup_steps` hyperparameters."""
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    groups = [
        {
            "params": [p for p in trained if p.ndim > 1],
            "weight_decay": module.hparams["weight_decay"],
        },
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = fused_where_possible(
        module, torch.optim.AdamW, groups, lr=module.hparams["lr"], betas=(0.9, 0.95)
    )
    scheduler = WarmupCosine(optimizer, run_length(module.trainer), module.hparams["warmup_steps"])
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
