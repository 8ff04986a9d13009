"""Builds AdamW with a linear warm-up and a cosine decay, with which every recipe trains."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch.optim import Optimizer

from trainer_app.errors import Refused
from trainer_app.recipes.common.checks import check_count, check_number

WARMUP_SHARE = 0.1  # of the run's steps, unless `warmup_steps` is given
FINAL_LR_SHARE = 0.1  # of the optimizer's rate


class WarmupCosine(torch.optim.lr_scheduler.LambdaLR):
    """Rises to the optimizer's rate over `warmup_steps`, and falls to a tenth at `total_steps`."""

    def __init__(
        self, optimizer: Optimizer, total_steps: int, warmup_steps: int | None = None
    ) -> None:
        if warmup_steps is None:
            warmup_steps = math.ceil(WARMUP_SHARE * total_steps)
        if warmup_steps > total_steps:
            raise Refused(
                f"model.warmup_steps={warmup_steps} is longer than the run, "
                f"which has {total_steps} steps.\n"
                f"Lower it, train for longer, or set it to null for {WARMUP_SHARE:.0%} of the run."
            )

        # A closure stays out of the checkpoint, so a run that is continued follows its new length.
        def lr_factor(step: int) -> float:
            if step < warmup_steps:
                return (step + 1) / warmup_steps
            decay_steps = max(1, total_steps - warmup_steps)
            progress = min(1.0, (step - warmup_steps) / decay_steps)
            return FINAL_LR_SHARE + (1 - FINAL_LR_SHARE) * (1 + math.cos(math.pi * progress)) / 2

        super().__init__(optimizer, lr_factor)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads the state, and sets the optimizer's rates for the present length of the run.

        The rates that the optimizer has restored belong to the length at the time of saving.
        """
        super().load_state_dict(state_dict)
        self._last_lr = [
            base_lr * lr_factor(self.last_epoch)
            for base_lr, lr_factor in zip(self.base_lrs, self.lr_lambdas, strict=True)
        ]
        for group, lr in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = lr


def check_optimization(lr: float, weight_decay: float, warmup_steps: int | None) -> None:
    """Refuses wrong values of the three settings that every recipe's model has."""
    check_number("model.lr", lr)
    check_number("model.weight_decay", weight_decay)
    if warmup_steps is not None:
        check_count("model.warmup_steps", warmup_steps, least=0)


def run_length(trainer: pl.Trainer) -> int:
    """Returns the number of optimizer steps in the whole run, or refuses a run without an end."""
    steps = trainer.estimated_stepping_batches
    if steps < 0 or math.isinf(steps):
        raise Refused(
            "The learning rate decays over the run, "
            "but the number of steps in this run is not known:\n"
            "it has no limit, or its data has no length. Set trainer.max_steps."
        )
    return int(steps)


def fused_where_possible(
    module: pl.LightningModule,
    adam: Callable[..., Optimizer],
    parameters: Iterable[Any],
    **options: Any,
) -> Optimizer:
    """Builds Adam or AdamW, with the fused kernel if the module can use it."""
    fused = None  # This leaves the choice to torch, where False would also turn `foreach` off.
    if _can_use_fused_kernel(module):
        fused = True
    optimizer = adam(parameters, fused=fused, **options)

    # A checkpoint records the kernel of the machine that wrote it. This machine keeps its own.
    def keep_kernel(_: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        groups = [{**group, "fused": fused} for group in state_dict["param_groups"]]
        return {**state_dict, "param_groups": groups}

    optimizer.register_load_state_dict_pre_hook(keep_kernel)
    return optimizer


def language_model_optimizers(module: pl.LightningModule) -> OptimizerLRScheduler:
    """Returns the optimizer and the scheduler for a transformer. Only its matrices are decayed.

    It reads `lr`, `weight_decay` and `warmup_steps` from the module's hyperparameters.
    """
    hparams = module.hparams
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    matrices = [parameter for parameter in trained if parameter.ndim > 1]
    vectors = [parameter for parameter in trained if parameter.ndim <= 1]
    groups = [
        {"params": matrices, "weight_decay": hparams["weight_decay"]},
        {"params": vectors, "weight_decay": 0.0},
    ]
    optimizer = fused_where_possible(
        module, torch.optim.AdamW, groups, lr=hparams["lr"], betas=(0.9, 0.95)
    )
    scheduler = WarmupCosine(optimizer, run_length(module.trainer), hparams["warmup_steps"])
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def _can_use_fused_kernel(module: pl.LightningModule) -> bool:
    if module.device.type in ("cpu", "mps"):
        return False
    if any(parameter.is_complex() for parameter in module.parameters()):
        return False
    # In mixed precision, Lightning's own plugin refuses to clip for a fused optimizer.
    precision = module.trainer.precision_plugin
    if getattr(precision, "clips_for_fused_optimizers", False):
        return True
    return not (isinstance(precision, MixedPrecision) and module.trainer.gradient_clip_val)
