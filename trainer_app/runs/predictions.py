"""The files in predictions/. Beside each shard, a small index says which samples it holds."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

from trainer_app.errors import Refused
from trainer_app.runs.files import read_json, replacing, shown, write_text


def spans(indices: Iterable[int]) -> list[list[int]]:
    """[start, stop) for each run of consecutive indices."""
    found: list[list[int]] = []
    for index in indices:
        if found and found[-1][1] == index:
            found[-1][1] += 1
        else:
            found.append([index, index + 1])
    return found


def _index(shard: Path) -> Path:
    return shard.with_name(f".{shard.stem}.json")


def write(
    folder: Path, indices: list[int], source: dict[str, Any], save: Callable[[IO[bytes]], None]
) -> None:
    """`source` says what made the predictions. Names sort by their first sample."""
    folder.mkdir(parents=True, exist_ok=True)
    shard = folder / f"part-{indices[0]:012d}.pt"
    write_text(_index(shard), json.dumps({"source": source, "spans": spans(indices)}))
    with replacing(shard) as file:
        save(file)


def done(folder: Path, source: dict[str, Any]) -> list[list[int]]:
    """The spans that an earlier start predicted."""
    found = []
    for shard in folder.glob("*.pt"):
        index = read_json(_index(shard))
        if index.get("source") != source:
            raise Refused(
                f"{shown(folder)} holds predictions from another checkpoint or other data.\n"
                "Move that folder away, or give ckpt_path with a new run_dir."
            )
        found += index["spans"]
    return found
