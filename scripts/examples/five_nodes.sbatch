#!/usr/bin/env bash
# 5 nodes × 4 GPUs. The layout is taken from the job, which saves and requeues itself before its
# time limit:
#   sbatch scripts/examples/five_nodes.sbatch [OVERRIDES]
#SBATCH --nodes=5
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# With exec, no shell is left to die of Slurm's SIGTERM and end the job before it has saved.
exec python -m trainer_app trainer=gpu data.global_batch_size=512 "$@"
