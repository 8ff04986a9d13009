"""Writes and reads one rank's file, which is in the safetensors format.

The safetensors library builds a whole file in memory, or maps all of it. Here the tensors pass
between their own memory and the file a few MB at a time, and the checksum is taken on the way.
"""

import json
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from trainer_app.errors import Failed
from trainer_app.runs.manifest import FileRecord, OpenFile

_BLOCK_BYTES = 4 * 2**20
_HEADER_LENGTH = struct.Struct("<Q")
_METADATA = "__metadata__"
_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


@dataclass(frozen=True)
class Chunk:
    """The part of a tensor that one rank writes: all of it, or its rows from `first_row` on."""

    values: torch.Tensor
    whole_shape: torch.Size
    first_row: int = 0

    @property
    def offsets(self) -> list[int]:
        """The index of its first element in the whole tensor."""
        offsets = [0] * len(self.whole_shape)
        if offsets:
            offsets[0] = self.first_row
        return offsets


def write_file(path: Path, blocks: Iterable[bytes | memoryview]) -> FileRecord:
    """Writes a new file through to the disk, and returns its entry for the manifest."""
    checksum = 0
    with open(path, "xb") as file:
        for block in blocks:
            file.write(block)
            checksum = zlib.crc32(block, checksum)
        file.flush()
        os.fsync(file.fileno())
        return FileRecord(path.name, file.tell(), checksum)


def shard_content(chunks: dict[str, Chunk]) -> Iterator[bytes | memoryview]:
    """Yields the bytes of a file with these chunks, which may be on any device."""
    # With the widest dtypes first, every tensor is aligned.
    chunks = dict(sorted(chunks.items(), key=lambda item: -item[1].values.element_size()))
    header = json.dumps(_header(chunks), separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    yield _HEADER_LENGTH.pack(len(header)) + header
    for chunk in chunks.values():
        flat = chunk.values.reshape(-1)
        for block in flat.split(_BLOCK_BYTES // flat.element_size()):
            block = block.cpu()
            if block.stride(0) != 1:
                block = block.clone(memory_format=torch.contiguous_format)
            yield block.view(torch.uint8).numpy().data


def _header(chunks: dict[str, Chunk]) -> dict[str, Any]:
    """Returns the header, with the metadata by which torch's own reader joins the shards."""
    tensors = {}
    places = {}
    position = 0
    for name, chunk in chunks.items():
        values = chunk.values
        shape = list(values.shape)
        offsets = chunk.offsets
        if values.dtype not in _DTYPE_NAMES:  # It is stored as bytes, in one more dimension.
            shape.append(values.element_size())
            offsets.append(0)
        end = position + values.numel() * values.element_size()
        dtype = _DTYPE_NAMES.get(values.dtype, "U8")
        tensors[name] = {"dtype": dtype, "shape": shape, "data_offsets": [position, end]}
        places[name] = {"saved_offsets": offsets}
        position = end
    metadata = {"format": "pt", "DCP_VERSION": "1.0", "DCP_SHARDING_INFO": json.dumps(places)}
    return {_METADATA: metadata} | tensors


class ShardFile:
    """Reads from a rank's file. Its header is parsed only if a tensor of it is needed."""

    def __init__(self, file: OpenFile) -> None:
        self._file = file

    def read_into(self, target: memoryview, name: str, offset: int) -> None:
        """Fills `target` with the bytes of a tensor's chunk, from `offset` on."""
        _fill(target, self._file, self._starts[name] + offset)

    @cached_property
    def _starts(self) -> dict[str, int]:
        (length,) = _HEADER_LENGTH.unpack(read_bytes(self._file, _HEADER_LENGTH.size))
        header = json.loads(read_bytes(self._file, length, _HEADER_LENGTH.size))
        del header[_METADATA]
        first = _HEADER_LENGTH.size + length
        return {name: first + tensor["data_offsets"][0] for name, tensor in header.items()}


def read_bytes(file: OpenFile, count: int, offset: int = 0) -> bytearray:
    """Returns so many bytes of a file."""
    content = bytearray(count)
    _fill(memoryview(content), file, offset)
    return content


def _fill(target: memoryview, file: OpenFile, offset: int) -> None:
    while len(target):
        try:
            count = os.preadv(file.descriptor, [target[: 2**30]], offset)
        except OSError as error:
            raise _cannot_read(file, error.strerror) from None
        if not count:
            raise _cannot_read(file, "it ends too early")
        target = target[count:]
        offset += count


def _cannot_read(file: OpenFile, why: str | None) -> Failed:
    return Failed(
        f"cannot read {file.path}: {why}.\n"
        "If a job has deleted that checkpoint meanwhile, use a copy. Otherwise check the disk."
    )
