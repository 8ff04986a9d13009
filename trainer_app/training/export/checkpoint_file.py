"""Writes the file that `torch.save` would, without ever holding one of its tensors whole.

Torch writes the archive with a hole for each storage. The holes are then filled a piece at a time.
"""

import struct
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import torch

from trainer_app.compat.torch_save import storages_by_record
from trainer_app.training.checkpoint import pieces, snapshot
from trainer_app.training.checkpoint.sharded.stored_tensor import StoredTensor

# The parts of a zip archive that are needed here: its headers' sizes, and where their fields are.
_LOCAL_HEADER = struct.Struct("<26xHH")  # the lengths of the name and the extra field that follow
_CENTRAL_HEADER = struct.Struct("<28xHHH12x")  # likewise, and of a comment
_CRC_IN_LOCAL_HEADER = 14
_CRC_IN_CENTRAL_HEADER = 16
_CRC_IN_DESCRIPTOR = 4
_HAS_DESCRIPTOR = 0x08  # the flag of a record whose checksum follows its content


def write(checkpoint: dict[str, Any], path: Path) -> bool:
    """Writes the file, and returns whether it holds Python objects."""
    stand_ins = _StandIns()
    checkpoint = {key: stand_ins.put_in(value) for key, value in checkpoint.items()}
    storages = storages_by_record(checkpoint)
    with torch.serialization.skip_data():
        torch.save(checkpoint, path)

    with zipfile.ZipFile(path) as archive, open(path, "r+b") as file:
        central_header = archive.start_dir
        for record in archive.infolist():
            name = record.filename.partition("/")[2]
            if name.startswith("data/"):
                _fill(file, record, central_header, stand_ins.content_of(storages[name]))
            file.seek(central_header)
            lengths = _CENTRAL_HEADER.unpack(file.read(_CENTRAL_HEADER.size))
            central_header += _CENTRAL_HEADER.size + sum(lengths)
    return bool(torch.serialization.get_unsafe_globals_in_checkpoint(path))


class _StandIns:
    """Ordinary tensors in the place of stored ones. They are never touched, so take no memory."""

    def __init__(self) -> None:
        self._by_id: dict[int, torch.Tensor] = {}
        self._stored_by_address: dict[int, StoredTensor] = {}

    def put_in(self, value: Any) -> Any:
        """Returns the value with a stand-in for each stored tensor."""
        if not any(isinstance(tensor, StoredTensor) for tensor in snapshot.tensors(value)):
            return value
        return snapshot.map_tensors(value, self._stand_in_for)

    def _stand_in_for(self, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, StoredTensor):
            return tensor
        if id(tensor) not in self._by_id:
            stand_in = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            self._by_id[id(tensor)] = stand_in
            self._stored_by_address[stand_in.data_ptr()] = tensor
        return self._by_id[id(tensor)]

    def content_of(self, storage: torch.UntypedStorage) -> torch.Tensor:
        """Returns a tensor with the bytes that belong in the storage's record."""
        if storage.data_ptr() in self._stored_by_address:
            return self._stored_by_address[storage.data_ptr()]
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _fill(
    file: BinaryIO, record: zipfile.ZipInfo, central_header: int, content: torch.Tensor
) -> None:
    """Writes a record's content, and its checksum in both places where the archive has it."""
    if content.numel() * content.element_size() != record.file_size:
        raise RuntimeError("an object in the checkpoint pickles differently each time")
    file.seek(record.header_offset)
    lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    file.seek(record.header_offset + _LOCAL_HEADER.size + sum(lengths))
    crc = 0
    for piece in pieces.bytes_of(content):
        file.write(piece)
        crc = zlib.crc32(piece, crc)

    own_place = record.header_offset + _CRC_IN_LOCAL_HEADER
    if record.flag_bits & _HAS_DESCRIPTOR:
        own_place = file.tell() + _CRC_IN_DESCRIPTOR
    for place in own_place, central_header + _CRC_IN_CENTRAL_HEADER:
        file.seek(place)
        file.write(crc.to_bytes(4, "little"))
