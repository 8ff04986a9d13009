"""The files in predictions/. Beside each shard, a small index says which samples it holds."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

from trainer_app.errors import Refused
from trainer_app.runs.files import display_path, read_json, replacing, write_text


def spans(indices: Iterable[int]) -> list[list[int]]:
    """Returns [start, stop) for each stretch of consecutive indices."""
    stretches: list[list[int]] = []
    for index in indices:
        if stretches and stretches[-1][1] == index:
            stretches[-1][1] = index + 1
        else:
            stretches.append([index, index + 1])
    return stretches


def write(
    folder: Path, indices: list[int], source: dict[str, Any], save: Callable[[IO[bytes]], None]
) -> None:
    """Writes the shard for these samples with `save`, and its index.

    `source` says what made the predictions. The names of shards sort by their first sample.
    """
    folder.mkdir(parents=True, exist_ok=True)
    shard = folder / f"part-{indices[0]:012d}.pt"
    index = {"source": source, "spans": spans(indices)}
    write_text(_index_path(shard), json.dumps(index))
    with replacing(shard) as file:
        save(file)


def done(folder: Path, source: dict[str, Any]) -> list[list[int]]:
    """Returns the spans that an earlier start predicted, and refuses those of another source."""
    predicted_spans = []
    for shard in folder.glob("*.pt"):
        index = read_json(_index_path(shard))
        if index.get("source") != source:
            raise Refused(
                f"{display_path(folder)} holds predictions from another checkpoint or other data.\n"
                "Move that folder away, or give ckpt_path with a new run_dir."
            )
        predicted_spans += index["spans"]
    return predicted_spans


def _index_path(shard: Path) -> Path:
    return shard.with_name(f".{shard.stem}.json")
