"""What rank 0 does to the run folder when training begins, once every check has passed."""

from pathlib import Path
from typing import Any

from trainer_app.errors import Failed
from trainer_app.protocol.rank import Rank
from trainer_app.runs import checkpoints, start
from trainer_app.runs.files import shown
from trainer_app.runs.folder import RunFolder


def unwritable(folder: RunFolder, error: OSError) -> Failed:
    path = shown(Path(error.filename or folder.root))
    return Failed(
        f"cannot write to {path}: {error.strerror}.\nFree some space, or make it writable."
    )


def clear_the_way(
    rank: Rank, folder: RunFolder, checkpoint: str, step: int, best_step: int | None
) -> None:
    """Sets aside the checkpoints that come after the one which the run goes on from."""
    aside = checkpoints.go_on_from(folder.checkpoints / Path(checkpoint).name, step, best_step)
    if aside:
        names = ", ".join(sorted(path.name for path in aside.iterdir()))
        rank.show(f"going on from step {step:,}, so {names} moved to {shown(aside)}")


def describe_start(
    rank: Rank, folder: RunFolder, plan: dict[str, Any], step: int, job: str | None
) -> None:
    """Writes the config and the plan. From here on, the same command continues, and does not rewind again."""
    this_start = {
        "step": step,
        **{key: plan[key] for key in ("num_nodes", "devices", "accumulate_grad_batches")},
    }
    starts = [
        earlier for earlier in folder.read("plan").get("starts", []) if earlier["step"] < step
    ]
    folder.identity()
    start.record_job(folder, job, step)
    folder.write_config(rank.config.raw)
    folder.write("plan", plan | {"starts": [*starts, this_start]})
