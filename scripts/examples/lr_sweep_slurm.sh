#!/usr/bin/env bash
# Four learning rates side by side, each a Slurm job with 2 GPUs. Run it on a login node:
#   scripts/examples/lr_sweep_slurm.sh [OVERRIDES]
exec python -m trainer_app --multirun launcher=slurm launcher.time=04:00:00 \
  trainer=gpu trainer.devices=2 model.lr=0.0001,0.0003,0.001,0.003 "$@"
