"""The benchmark's rows for trainer.strategy=fsdp: a model of 50M parameters on four ranks."""

import tempfile
from operator import itemgetter

import numpy as np
from commands import TRAINER_APP, app_command, peer_command
from measuring import interleaved_step_ms, one_at_a_time, show
from rows import Options
from sides import RunningSide, Side

RANKS = 4
MODEL = {"blocks": 12, "width": 2048}
LARGER_MODEL = {"blocks": 48, "width": 2048}
NO_MODEL = {"blocks": 12, "width": 8}  # It runs the same code, and has next to no weights.


def _ours(strategy: str, *overrides: str) -> list[str]:
    return app_command(RANKS, f"trainer.strategy={strategy}", "data.num_workers=0", *overrides)


def shard_memory(options: Options) -> None:
    """Compares the memory that the model adds to the largest rank under fsdp and under ddp."""

    def peak_memory_mb(side: RunningSide) -> float:
        side.wait_for_steps(6)
        return side.largest_rank_mb()

    def added_mb(strategy: str) -> float:
        sides = {
            "with": Side(_ours(strategy), **MODEL),
            "without": Side(_ours(strategy), **NO_MODEL),
        }
        [peaks] = one_at_a_time(sides, peak_memory_mb, repeats=1)
        return peaks["with"] - peaks["without"]

    results = [{name: added_mb(name) for name in ("fsdp", "ddp")} for _ in range(options.repeats)]
    title = f"Peak memory (RSS) that 50M parameters add to the largest of {RANKS} ranks"
    show(title, "MB", results, [("fsdp", "ddp")])


def shard_step(options: Options) -> None:
    """Times a sharded step beside a plain FSDP2 loop's."""
    sides = {
        "ours": Side(_ours("fsdp"), **MODEL),
        "plain": Side(peer_command("plain_fsdp", RANKS), **MODEL),
    }
    results = interleaved_step_ms(sides, options.repeats, dict.fromkeys(sides, 6))
    show(
        f"A step of 50M parameters, sharded over {RANKS} ranks", "ms", results, [("ours", "plain")]
    )


def shard_save(options: Options) -> None:
    """Measures the pause of a sharded save, beside a plain FSDP2 loop that saves and waits."""
    interval = 10
    saves = 3

    def pauses(side: RunningSide) -> tuple[float, float]:
        step_seconds = np.diff(side.wait_for_steps(interval * saves + 1))
        excess = step_seconds[interval - 1 :: interval] - np.median(step_seconds)
        return excess[0], excess[1:].mean()

    commands = {
        "ours": _ours("fsdp", f"checkpoint.every_n_steps={interval}"),
        "blocking": peer_command("plain_fsdp", RANKS),
    }
    sides = {name: Side(each, save_every=interval, **MODEL) for name, each in commands.items()}
    results = one_at_a_time(sides, pauses, options.repeats)
    titles = ["Training paused by the first sharded checkpoint of 600 MB", "By a later one"]
    for index, title in enumerate(titles):
        show(title, "s", results, [("ours", "blocking")], itemgetter(index))


def shard_export(options: Options) -> None:
    """Measures the memory that the model adds to `command=export`, at two sizes."""
    models = {"none": NO_MODEL, "50M parameters": MODEL, "200M parameters": LARGER_MODEL}
    peaks: dict[str, list[float]] = {}
    for name, model in models.items():
        with tempfile.TemporaryDirectory() as folder:
            run_dir = f"run_dir={folder}/run"
            with Side(_ours("fsdp", run_dir, "trainer.max_steps=1"), **model).start() as training:
                training.wait_for_end()
            export = {name: Side([*TRAINER_APP, "command=export", run_dir], **model)}
            repeats = one_at_a_time(export, RunningSide.watch_memory_mb, options.repeats)
        peaks[name] = [repeat[name] for repeat in repeats]
    without = peaks.pop("none")
    results = [
        {name: peaks[name][repeat] - without[repeat] for name in peaks}
        for repeat in range(options.repeats)
    ]
    show("Peak memory (RSS) that the model adds to an export from shards", "MB", results)


SHARDING_ROWS = [shard_memory, shard_step, shard_save, shard_export]
