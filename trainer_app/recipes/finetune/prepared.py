"""The samples of files that cannot be read in place: tables, packed files and conversations."""

import itertools
import sys
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer_app.errors import Refused
from trainer_app.recipes.common.files import FileVersion
from trainer_app.recipes.common.reading.formats import Format, format_of, text_blocks
from trainer_app.recipes.common.reading.record import Record
from trainer_app.recipes.common.reading.records import documents_in, records_in
from trainer_app.recipes.finetune import cache, conversations
from trainer_app.recipes.finetune.chat import ChatEncoder, Example
from trainer_app.recipes.finetune.passages import BLOCK, Passage, cut

_VERSION = 2  # Raise it whenever the same files would give other rows.
_WORTH_A_WORD = 10 * 2**20  # bytes
_SCHEMA = pa.schema(
    {
        "file": pa.int32(),
        "is_left_out": pa.bool_(),
        # Either a passage:
        "text": pa.large_string(),
        "ends_document": pa.bool_(),
        # or an example:
        "tokens": pa.large_list(pa.int32()),
        "is_trained": pa.large_list(pa.bool_()),
        "full_length": pa.int64(),
        "dropped": pa.string(),
    }
)


class PreparedSamples:
    """The passages and the conversations in some files, which are read once into the cache.

    Memory holds 8 bytes for each sample.

    Args:
        field: The column that holds a record's text.
        limit: The most bytes in a passage.
        chat: Without it, conversations are refused.
    """

    def __init__(
        self, versions: Sequence[FileVersion], field: str, limit: int, chat: ChatEncoder | None
    ) -> None:
        self.files = [version.file for version in versions]

        def make_rows() -> cache.Rows:
            size = sum(version.size for version in versions)
            if size > _WORTH_A_WORD:
                print(f"Preparing {size / 2**20:,.0f} MB of data, once.", file=sys.stderr)
            for number, file in enumerate(self.files):
                for sample in _samples_in(file, field, limit, chat):
                    is_left_out = isinstance(sample, Example) and not sample.is_trained.any()
                    yield {"file": number, "is_left_out": is_left_out, **sample._asdict()}

        key = (_VERSION, versions, field, limit, chat and chat.fingerprint())
        self.cached = cache.cached_file(key, _SCHEMA, make_rows)
        self.rows = np.flatnonzero(~self._table["is_left_out"].to_numpy())

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Passage | Example:
        number = int(self.rows[index])
        row = {name: self._table[name][number] for name in _SCHEMA.names}
        if row["text"].is_valid:
            return Passage(row["text"].as_py(), row["ends_document"].as_py())
        tokens = row["tokens"].values.to_numpy()
        is_trained = row["is_trained"].values.to_numpy(zero_copy_only=False)
        return Example(tokens, is_trained, row["full_length"].as_py(), row["dropped"].as_py())

    def files_of_conversations(self) -> set[str]:
        """Returns the files that hold conversations."""
        numbers = self._table["file"].filter(self._table["full_length"].is_valid())
        return {self.files[number] for number in pc.unique(numbers).to_pylist()}

    def conversation_lengths(self) -> np.ndarray:
        """Returns each conversation's tokens before it was cut, also of those that are left out."""
        return np.asarray(self._table["full_length"].drop_null().to_numpy())

    def count_left_out(self) -> int:
        """Returns how many conversations have no trained token within the limit."""
        return self._table.num_rows - len(self)

    def count_dropped(self) -> Counter[str]:
        """Returns what the template has not written, and in how many conversations."""
        counts = pc.value_counts(self._table["dropped"].drop_null()).to_pylist()
        return Counter({each["values"]: each["counts"] for each in counts})

    def first_example(self) -> Example | None:
        """Returns the first conversation that is not left out."""
        is_example = self._table["full_length"].is_valid().to_numpy()[self.rows]
        if not is_example.any():
            return None
        example = self[int(is_example.argmax())]
        assert isinstance(example, Example)
        return example

    @property
    def _table(self) -> pa.Table:
        return cache.table_in(self.cached)


def records_to_sample(file: str, field: str) -> Iterator[Record]:
    """Returns a file's records, with the columns of a document and those of a conversation."""
    return records_in(file, [field, *conversations.COLUMNS])


def _samples_in(
    file: str, field: str, limit: int, chat: ChatEncoder | None
) -> Iterator[Passage | Example]:
    """Yields a file's samples. Its first record says whether they are conversations."""
    if format_of(file) is Format.TEXT:
        for text, is_last in text_blocks(file, BLOCK):
            if text.strip():
                yield from cut(text, limit, ends_document=is_last)
        return

    later = records_to_sample(file, field)
    first = next(later, None)
    if first is None:
        return
    records = itertools.chain([first], later)
    if not conversations.has_conversation(first, field):
        for document in documents_in(records, field):
            yield from cut(document, limit)
        return
    if chat is None:
        raise Refused(f"{first.where}, is a conversation.\nRead it with TokenizedPassages.")
    for record in records:
        yield chat.encode(conversations.read_conversation(record, field))
