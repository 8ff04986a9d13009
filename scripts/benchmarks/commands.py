"""The command lines and the environment of the sides that the benchmark compares.

A side is one contender in a row: trainer_app ("ours" in the output) or one of the peers.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
TRAINER_APP = [sys.executable, "-m", "trainer_app"]
BATCH_PER_RANK = 32  # work.BATCH, which this process does not import because that loads torch.
MAX_STEPS = 10**6  # No side gets this far: it is ended once it has been measured.
TIMEOUT_SECONDS = 600

# The thresholds that trainer_app's ranks give to glibc, so that the heap keeps freed tensors.
HEAP_SETTINGS = {"MALLOC_MMAP_THRESHOLD_": 32 * 2**20, "MALLOC_TRIM_THRESHOLD_": 256 * 2**20}
# These peers stand for the least that a step can cost, so they get the heap settings too. Stock
# Lightning and Accelerate stand for what their users get, and keep their defaults.
LIMIT_PEERS = ("plain", "plain_node", "plain_fsdp", "bare", "compiled")


def environment(**settings: Any) -> dict[str, str]:
    """Returns the environment of a side, in which `work.SETTINGS` finds `settings`."""
    return os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "TERM": "xterm",
        "COLUMNS": "120",
        "PYTHONPATH": os.pathsep.join([str(HERE), str(HERE.parent.parent)]),
        "BENCHMARK": json.dumps({"steps": MAX_STEPS, **settings}),
    }


def with_heap_settings(command: list[str]) -> list[str]:
    """Returns `command` with the heap settings that trainer_app's ranks have.

    The ranks leave the heap alone if the user has set a MALLOC_ variable, and so does this.
    """
    if any(name.startswith("MALLOC_") for name in os.environ):
        return command
    assignments = [f"{name}={value}" for name, value in HEAP_SETTINGS.items()]
    return ["env", *assignments, *command]


def app_command(ranks: int, *overrides: str) -> list[str]:
    """Returns the command that trains the benchmark's model with trainer_app."""
    return [
        *TRAINER_APP,
        "model=custom",
        "model._target_=module.Net",
        "data=custom",
        "+data.train_dataset._target_=work.Samples",
        "trainer.accelerator=cpu",
        f"trainer.devices={ranks}",
        f"data.global_batch_size={BATCH_PER_RANK * ranks}",
        f"trainer.max_steps={MAX_STEPS}",
        *overrides,
    ]


def peer_command(name: str, ranks: int) -> list[str]:
    """Returns the command that trains with the peer `name` of peers.py."""
    command = [sys.executable]
    if name in ("accelerate", "plain_fsdp") or (name == "plain" and ranks > 1):
        command += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command += [f"--nproc-per-node={ranks}"]
    command += [str(HERE / "peers.py"), name, str(ranks)]
    if name in LIMIT_PEERS:
        return with_heap_settings(command)
    return command


def on_two_nodes(command: list[str], megabits: int) -> list[str]:
    """Returns a command that runs `command` once on each end of a link of that speed."""
    namespaces = ["unshare", "--user", "--map-root-user", "--net", "--uts"]
    return [*namespaces, str(HERE / "two_nodes"), f"{megabits}mbit", *command]


def script_command(name: str, *arguments: str) -> list[str]:
    """Returns the command that runs a script of this folder."""
    return [sys.executable, str(HERE / name), *arguments]


def output_of(command: list[str]) -> str:
    """Runs `command` in the sides' environment, and returns what it printed."""
    return subprocess.check_output(command, env=environment(), timeout=TIMEOUT_SECONDS, text=True)
