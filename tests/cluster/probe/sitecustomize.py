"""With this folder on PYTHONPATH, each rank of command=train records where it is, in place of training.

Everything up to the ranks is real, and nothing imports torch. The GPUs are those of CUDA_VISIBLE_DEVICES, as for CUDA.
"""

import json
import os
import socket
from pathlib import Path

from trainer_app.commands import train
from trainer_app.launch import hardware
from trainer_app.protocol.outcome import Outcome


def visible_gpus():
    return [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]


def record(rank, task):
    place = rank.place
    seen = {
        "rank": place.rank,
        "layout": f"{place.nodes}x{place.devices}",
        "launcher": place.launcher,
        "host": socket.gethostname(),
        "visible": visible_gpus(),
        "index": place.gpu,
        "of_slurm": os.environ.get("SLURM_STEP_GPUS"),
        "nic": os.environ.get("OMPI_MCA_btl_openib_if_include"),  # noqa: SIM112 (Slurm sets it for a step with a nic)
    }
    Path(f"seen.{place.rank}.jsonl").write_text(json.dumps(seen) + "\n")
    return Outcome("finished")


train.load_entry = lambda: record
hardware.usable_gpus = lambda trainer: 0 if trainer.accelerator == "cpu" else len(visible_gpus())
