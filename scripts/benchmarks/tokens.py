"""The benchmark's row for data=tokens: 100 GB of sparse shards beside 1 MB."""

import subprocess
import tempfile
import time
from pathlib import Path

from commands import TIMEOUT_SECONDS, TRAINER_APP, environment
from measuring import show
from rows import Options

SHARDS = {"100 GB": [10**8] * 1000, "1 MB": [10**6]}  # the bytes of each file
BATCH = 8


def tokens(options: Options) -> None:
    """Times a command that takes a run's first step, and one that takes its epoch's last two."""
    opening, resuming = [], []
    for _ in range(options.repeats):
        times = {name: _open_and_resume(sizes) for name, sizes in SHARDS.items()}
        opening.append({name: first for name, (first, _) in times.items()})
        resuming.append({name: second for name, (_, second) in times.items()})
    show("A command that opens token shards and takes one step", "s", opening, [tuple(SHARDS)])
    show("One that resumes at their end", "s", resuming, [tuple(SHARDS)])


def _open_and_resume(sizes: list[int]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "shards").mkdir()
        for number, size in enumerate(sizes):
            with open(folder / "shards" / f"{number}.bin", "wb") as file:
                file.truncate(size)
        opening = _seconds(folder, "trainer.max_time={seconds:0.001}")
        _move_to_end_of_epoch(folder / "run" / "checkpoints")
        return opening, _seconds(folder)


def _seconds(folder: Path, *overrides: str) -> float:
    command = [*TRAINER_APP, "data=tokens", "data.path=shards", "run_dir=run", *overrides]
    command += [f"data.global_batch_size={BATCH}", "data.max_held_out=8", "trainer.max_epochs=1"]
    command += ["trainer.accelerator=cpu", "model.sample_bytes=0"]
    start = time.perf_counter()
    options = {"cwd": folder, "env": environment(), "timeout": TIMEOUT_SECONDS}
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)
    return time.perf_counter() - start


def _move_to_end_of_epoch(checkpoints: Path) -> None:
    """Rewrites the checkpoint's position, since training up to there would take weeks."""
    import torch  # only here, so that the other rows do not load it

    checkpoint = torch.load(checkpoints / "last.ckpt", weights_only=True)
    state = checkpoint["trainer_app"]
    step = -(-state["samples_per_epoch"] // BATCH) - 2
    state["position"] |= {"step": step, "index": step, "samples": step * BATCH}
    checkpoint["global_step"] = step
    for file in checkpoints.glob("*.ckpt"):
        file.unlink()
    torch.save(checkpoint, checkpoints / "last.ckpt")


TOKEN_ROWS = [tokens]
