"""Keeps this released import path working. The code is in `recipes/common/`."""

from trainer_app.recipes.common.optimization import (
    FINAL_LR_SHARE,
    WARMUP_SHARE,
    WarmupCosine,
    check_optimization,
    fused_where_possible,
    language_model_optimizers,
    run_length,
)

__all__ = [
    "FINAL_LR_SHARE",
    "WARMUP_SHARE",
    "WarmupCosine",
    "check_optimization",
    "fused_where_possible",
    "language_model_optimizers",
    "run_length",
]
