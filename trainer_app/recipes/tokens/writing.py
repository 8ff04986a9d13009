"""Tokenizes documents, and writes their tokens as `.npy` shards."""

import shutil
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainer_app.errors import Failed, Refused
from trainer_app.recipes.common.files import locate, walk
from trainer_app.recipes.common.hub import from_pretrained
from trainer_app.recipes.common.reading.formats import Format, format_of, text_blocks
from trainer_app.recipes.common.reading.records import documents_in, records_in

_AT_ONCE = 2**20  # characters

Piece = tuple[str, bool]
"""Some text, and whether its document ends with it."""


@dataclass
class Written:
    """What went into the shards."""

    vocab_size: int
    files: int
    documents: int = 0
    tokens: int = 0
    shards: int = 0


def write_shards(
    path: str, folder: Path, tokenizer_name: str, field: str, shard_tokens: int
) -> Written:
    """Writes the documents under `path`, each with the end-of-text token, to a new folder.

    The folder appears whole or not at all.
    """
    files = list(walk(locate(path, has_default=False)))
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise Refused(f"{folder} exists, and nothing is overwritten.\nName a new folder.")
    tokenizer = from_pretrained("AutoTokenizer", "--tokenizer", tokenizer_name)
    written = Written(max(tokenizer.get_vocab().values()) + 1, len(files))
    dtype = np.uint16 if written.vocab_size <= 2**16 else np.uint32

    folder = folder.resolve()
    partial = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        partial.mkdir(parents=True)
        runs = _tokenized(_pieces_in(files, field), tokenizer, written)
        for shard in _in_shards(runs, np.empty(shard_tokens, dtype)):
            np.save(partial / f"{written.shards:08d}.npy", shard)
            written.shards += 1
            written.tokens += len(shard)
        if not written.tokens:
            raise Refused(f"{path} has no text.\nName a file with some, or a folder of them.")
        partial.replace(folder)
    except OSError as error:
        raise Failed(
            f"cannot write {folder}: {error}.\nFree some space, or name another folder."
        ) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return written


def _pieces_in(files: list[str], field: str) -> Iterator[Piece]:
    for file in files:
        if format_of(file) is Format.TEXT:
            yield from text_blocks(file, _AT_ONCE)
        else:
            for document in documents_in(records_in(file, [field]), field):
                yield document, True


def _tokenized(pieces: Iterable[Piece], tokenizer: Any, written: Written) -> Iterator[list[int]]:
    """Yields each piece's tokens, and counts the documents."""
    end_token = tokenizer.eos_token_id
    for batch in _in_batches(pieces):
        texts = [text for text, _ in batch]
        encoded = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        for tokens, (_, ends_document) in zip(encoded, batch, strict=True):
            if ends_document and end_token is not None and tokens[-1:] != [end_token]:
                tokens.append(end_token)
            written.documents += ends_document
            yield tokens


def _in_batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Groups pieces, which a tokenizer then works on in parallel."""
    batch: list[Piece] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece[0])
        if size >= 2 * _AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _in_shards(runs: Iterable[list[int]], buffer: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the buffer whenever the tokens have filled it, and at the end what is left."""
    filled = 0
    for run in runs:
        tokens = np.array(run, dtype=buffer.dtype)
        while len(tokens):
            taken = min(len(tokens), len(buffer) - filled)
            buffer[filled : filled + taken] = tokens[:taken]
            filled += taken
            tokens = tokens[taken:]
            if filled == len(buffer):
                yield buffer
                filled = 0
    if filled:
        yield buffer[:filled]
