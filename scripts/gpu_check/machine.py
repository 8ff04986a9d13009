"""Prints the versions and the devices as JSON. It is run by the Python that the tests will have."""

import json
import os
import platform
import shutil
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch


def output_of(*command: str) -> str:
    """Returns the first line that a command prints, or "unknown" if it cannot be run."""
    with suppress(OSError, subprocess.SubprocessError, IndexError):
        done = subprocess.run(
            command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=10
        )
        if done.returncode == 0:
            return done.stdout.splitlines()[0]
    return "unknown"


def gpus() -> list[str]:
    """Returns a description of each GPU that torch can use."""
    if not torch.cuda.is_available():
        return []
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [
        f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB, capability {gpu.major}.{gpu.minor})"
        for gpu in found
    ]


def main() -> None:
    """Prints the facts."""
    facts = {
        "commit": output_of("git", "describe", "--always", "--dirty"),
        "system": f"{platform.platform()}, {len(os.sched_getaffinity(0))} cores",
        "Python": platform.python_version(),
        "torch": torch.__version__,
    }
    for name in "pytorch-lightning", "hydra-core", "triton":
        with suppress(metadata.PackageNotFoundError):
            facts[name] = metadata.version(name)
    facts["CUDA"] = torch.version.cuda or "none"
    if torch.distributed.is_nccl_available():
        facts["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    facts["driver"] = output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    facts["compiler"] = shutil.which("g++") or "no g++, which trainer.compile needs"
    facts["GPUs"] = "; ".join(gpus()) or "none"
    print(json.dumps(facts))


if __name__ == "__main__":
    main()
