"""Keeps prepared samples in an Arrow file, which all ranks map and later starts find again."""

import functools
import hashlib
import itertools
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from trainer_app.errors import Refused
from trainer_app.recipes.common.checks import import_extra

_ROWS_AT_ONCE = 256

Rows = Iterator[dict[str, Any]]


def cached_file(key: object, schema: pa.Schema, make_rows: Callable[[], Rows]) -> str:
    """Returns the file with the rows for this key, and writes it unless an earlier call has."""
    hub = import_extra("huggingface_hub", "hf")
    filelock = import_extra("filelock", "hf")
    name = hashlib.sha256(ascii(key).encode()).hexdigest()[:32]
    try:
        path: Path = hub.cached_assets_path("trainer_app") / f"{name}.arrow"
        if not path.exists():
            with ExitStack() as stack:
                with suppress(NotImplementedError):  # Without locks, each rank does the work.
                    stack.enter_context(filelock.FileLock(path.with_suffix(".lock")))
                if not path.exists():
                    _write(path, schema, make_rows())
    except OSError as error:
        raise Refused(
            f"cannot keep the prepared samples in Hugging Face's cache: {error}.\n"
            "Free some space, or set the variable HF_ASSETS_CACHE to another folder."
        ) from error
    return str(path)


@functools.lru_cache(maxsize=256)
def table_in(file: str) -> pa.Table:
    """Returns such a file's table, which is mapped and not read."""
    try:
        return pa.ipc.open_file(pa.memory_map(file)).read_all()
    except (pa.ArrowException, OSError) as error:
        raise Refused(
            f"the prepared samples in {file} do not open: {error}.\n"
            "Delete that file, and start again."
        ) from error


def _write(path: Path, schema: pa.Schema, rows: Rows) -> None:
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "wb") as file:
            with pa.ipc.new_file(file, schema) as writer:
                while batch := list(itertools.islice(rows, _ROWS_AT_ONCE)):
                    writer.write_batch(pa.RecordBatch.from_pylist(batch, schema))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
