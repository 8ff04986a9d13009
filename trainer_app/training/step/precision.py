"""Mixed precision that can clip the gradients of a fused optimizer.

With 16-mixed, the host waits in every step to learn whether a gradient has overflowed, unless the
optimizer is a fused one, which skips such a step by itself. But Lightning leaves the unscaling to
that optimizer too, and so refuses to clip. It even refuses with bf16-mixed, which scales nothing.
"""

from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning import plugins

from trainer_app.compat.grad_scaler import handles_unscaling


class MixedPrecision(plugins.MixedPrecision):
    """Unscales before it clips. Checkpoints hold the scaler's state under this class's name."""

    clips_for_fused_optimizers = True  # The recipes ask for this.
    _unscales_early = False

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Any, model: pl.LightningModule, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        scaler = self.scaler
        if scaler is None or not _is_fused_and_clipped(optimizer, model):
            return super().optimizer_step(optimizer, model, closure, **kwargs)

        def closure_and_unscale() -> Any:
            loss = closure()
            if loss is not None:
                scaler.unscale_(optimizer)  # The scaler then tells the optimizer not to.
            return loss

        self._unscales_early = True
        try:
            return super().optimizer_step(optimizer, model, closure_and_unscale, **kwargs)
        finally:
            self._unscales_early = False

    def clip_gradients(self, *args: Any, **kwargs: Any) -> None:
        if self.scaler is None or self._unscales_early:
            plugins.Precision.clip_gradients(self, *args, **kwargs)
        else:
            super().clip_gradients(*args, **kwargs)


def _is_fused_and_clipped(optimizer: Any, module: pl.LightningModule) -> bool:
    is_clipped = module.automatic_optimization and bool(module.trainer.gradient_clip_val)
    return is_clipped and handles_unscaling(optimizer)
