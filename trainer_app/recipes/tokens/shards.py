"""Reads token ids from `.bin` and `.npy` files of any size."""

import os
import struct
from typing import NamedTuple

import numpy as np

from trainer_app.errors import Refused
from trainer_app.phrases import listed
from trainer_app.recipes.common.files import SHARD_SUFFIXES, locate, walk
from trainer_app.recipes.common.joined_files import JoinedFiles

DTYPES = ("uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64")
_USUAL_DTYPE = "uint16"
_MOST_SHARDS_CHECKED = 256
_LEAST_TO_JUDGE_WIDTH = 64  # tokens
# llm.c and modded-nanogpt begin a shard with 1,024 bytes: a mark, a version, the count, and zeros.
_HEADER_BYTES = 1024
_HEADER_START = struct.Struct("<iii")
_DTYPE_BY_MARK = {20240520: "<u2", 20240801: "<u4"}


class _Layout(NamedTuple):
    """Where a file's tokens are."""

    offset: int  # in bytes
    dtype: str
    length: int  # in tokens


class Shards(JoinedFiles):
    """The shards under a path, end to end, which can be sliced like an array.

    Args:
        key: The config's key that holds `path`.
        dtype: The type of the ids in a `.bin` file without a header. None means uint16.
        vocab_size: If it is given, reading an id that is not below it is refused.
    """

    def __init__(self, key: str, path: str, dtype: str | None, vocab_size: int | None) -> None:
        if dtype is not None and str(dtype).lower() not in DTYPES:
            raise Refused(f"data.dtype={dtype} is not valid.\nIt must be {', '.join(DTYPES)}.")
        self.key = key
        self.stated_dtype = dtype
        self.vocab_size = vocab_size
        self.warnings: list[str] = []

        root = locate(path, key, has_default=False)
        files = []
        self.skipped = []  # the names of the files that are not shards
        for file in walk(root):
            if file.lower().endswith(SHARD_SUFFIXES):
                files.append(file)
            else:
                self.skipped.append(os.path.basename(file))
        if not files:
            raise Refused(
                f"{key}={path} has no .bin or .npy file, only {listed(self.skipped, 3) or 'none'}."
                "\nTo make shards from text, see: python -m trainer_app.recipes.tokens --help"
            )
        layouts = [self._layout_of(file) for file in files]
        super().__init__(root, files, [layout.length for layout in layouts])
        self.offsets = np.array([layout.offset for layout in layouts])
        self.dtypes = np.array([layout.dtype for layout in layouts])

    def __getitem__(self, span: slice) -> np.ndarray:
        pieces = [self._tokens_in(*piece) for piece in self.pieces(span)]
        return np.concatenate(pieces, dtype=np.int64, casting="unsafe")

    def check_beginnings(self, most_tokens: int) -> None:
        """Reads up to so many tokens from the starts of the shards, to find mistakes early."""
        lengths = np.diff(self.starts)
        numbers = np.flatnonzero(lengths)
        numbers = numbers[:: len(numbers) // _MOST_SHARDS_CHECKED + 1].tolist()
        for number in numbers:
            count = min(int(lengths[number]), most_tokens // len(numbers) + 1)
            tokens = self._tokens_in(number, 0, count)
            if not self.offsets[number] and not self.warnings and _are_halves(tokens):
                self._object_to_width(number, tokens)

    def _layout_of(self, file: str) -> _Layout:
        if file.lower().endswith(".npy"):
            return self._layout_of_array(file)
        size = os.path.getsize(file)
        with open(file, "rb", buffering=0) as stream:
            start = stream.read(_HEADER_START.size).ljust(_HEADER_START.size, b"\0")
        mark, _, length = _HEADER_START.unpack(start)
        if dtype := _DTYPE_BY_MARK.get(mark):
            if size != _HEADER_BYTES + length * np.dtype(dtype).itemsize:
                raise Refused(
                    f"{self.key}: {file} has {size:,} bytes, which does not fit the {length:,} "
                    "tokens that its header states.\nCopy or make the shard again."
                )
            return _Layout(_HEADER_BYTES, dtype, length)

        plain_dtype = np.dtype(str(self.stated_dtype or _USUAL_DTYPE).lower())
        if size % plain_dtype.itemsize:
            raise Refused(
                f"{self.key}: {file} has {size:,} bytes, which is not a whole number of "
                f"{plain_dtype.name} tokens of {plain_dtype.itemsize} bytes.\n"
                "Set data.dtype to the type that it was written with, or copy it again."
            )
        return _Layout(0, plain_dtype.str, size // plain_dtype.itemsize)

    def _layout_of_array(self, file: str) -> _Layout:
        try:
            array = np.lib.format.open_memmap(file, mode="r")
        except (ValueError, OSError, EOFError) as error:
            raise Refused(
                f"{self.key}: {file} does not open as a NumPy array: {error}.\n"
                "Copy it again. If it holds bare ids, rename it to .bin and set data.dtype."
            ) from error
        if array.dtype.kind not in "iu":
            raise Refused(
                f"{self.key}: {file} holds {array.dtype}, and token ids are whole numbers.\n"
                "Save it with an integer type, or move it out of the folder."
            )
        if not array.flags.c_contiguous:
            raise Refused(
                f"{self.key}: {file} is stored column by column.\n"
                "Save np.ascontiguousarray(tokens) in its place."
            )
        return _Layout(array.offset, array.dtype.str, array.size)

    def _tokens_in(self, number: int, first: int, count: int) -> np.ndarray:
        dtype = np.dtype(str(self.dtypes[number]))
        offset = int(self.offsets[number]) + first * dtype.itemsize
        tokens = np.frombuffer(self.read(number, offset, count * dtype.itemsize), dtype)
        limit = self.vocab_size or np.iinfo(np.int64).max
        if int(tokens.min()) < 0 or int(tokens.max()) >= limit:
            raise self._beyond_vocabulary(number, first, tokens)
        return tokens

    def _beyond_vocabulary(self, number: int, first: int, tokens: np.ndarray) -> Refused:
        place = int(tokens.argmax())
        cause = f"and the vocabulary has only {self.vocab_size or 0:,} tokens"
        fix = "Set model.vocab_size to the size of the tokenizer, or take a model that fits it."
        if tokens.min() < 0:
            place = int(tokens.argmin())
            cause = "and no id is below 0"
            fix = "Make the shard again, without padding or ignored labels."
        if not self.offsets[number]:
            fix += f" If the file is not {tokens.dtype.name}, set data.dtype."
        return Refused(
            f"{self.key}: {self.file(number)} has the id {tokens[place]} "
            f"at position {first + place:,}, {cause}.\n{fix}"
        )

    def _object_to_width(self, number: int, tokens: np.ndarray) -> None:
        """Refuses ids that seem to be read in halves, or warns if data.dtype was set."""
        text = (
            f"{self.key}: read as {tokens.dtype.name}, every second id in {self.file(number)} is "
            "0 or near it, as if the ids were wider.\n"
            "Set data.dtype to the type that it was written with, such as uint32 or int64."
        )
        if self.stated_dtype is None:
            raise Refused(text)
        self.warnings.append(text)


def _are_halves(tokens: np.ndarray) -> bool:
    """Returns whether the ids look like the lower and the upper halves of wider ones."""
    if len(tokens) < _LEAST_TO_JUDGE_WIDTH:
        return False
    largest_lower = int(tokens[0::2].max())
    largest_upper = int(tokens[1::2].max())
    if largest_upper == 0:
        return largest_lower > 0
    return largest_upper < 8 and largest_lower > 255  # a vocabulary of up to half a million
