"""Says in the plan how the files were read, and what is trained in a conversation."""

import itertools
import os
from collections import Counter, defaultdict

import numpy as np

from trainer_app.phrases import count, listed
from trainer_app.recipes.common.reading.formats import Format, format_of
from trainer_app.recipes.finetune.chat import ChatEncoder, Example
from trainer_app.recipes.finetune.corpus import Corpus

_MOST_NAMES = 3
_MOST_PIECES = 6  # of an example: three turns of the assistant's, and what comes before each
_LONGEST_PIECE = 240  # characters


def describe(corpus: Corpus, field: str, chat: ChatEncoder) -> list[tuple[str, str]]:
    """Returns the plan's rows, as labels and texts."""
    rows = [("files", _describe_files(corpus, field))]
    examples = [part.first_example() for part in corpus.prepared]
    if corpus.has_conversations():
        rows.append(("chat", _describe_lengths(corpus, chat.max_tokens)))
    if example := next(filter(None, examples), None):
        rows.append(("example", f"trained tokens are in ⟦ ⟧\n{_marked(example, chat)}"))
    dropped = sum((part.count_dropped() for part in corpus.prepared), Counter[str]())
    for what, number in dropped.items():
        warning = (
            f"in {count(number, 'conversation')}, the chat template leaves out {what}.\n"
            "If the model is to see that, set model.chat_template to a Jinja file that writes it."
        )
        rows.append(("warning", warning))
    return rows


def _describe_files(corpus: Corpus, field: str) -> str:
    """Returns a line for each format and each way in which it was read."""
    of_conversations = set().union(*(part.files_of_conversations() for part in corpus.prepared))
    names = defaultdict(list)
    for file in corpus.files:
        file_format = format_of(file)
        read_as = f"documents, from the column {field!r}"
        if file in of_conversations:
            read_as = "conversations"
        elif file_format is Format.TEXT:
            read_as = "whole documents"
        names[file_format, read_as].append(_printable(os.path.basename(file)))
    return "\n".join(
        f"{count(len(files), f'{file_format.value} file')} as {read_as}: "
        f"{listed(files, _MOST_NAMES)}"
        for (file_format, read_as), files in names.items()
    )


def _describe_lengths(corpus: Corpus, max_tokens: int | None) -> str:
    lengths = np.concatenate([part.conversation_lengths() for part in corpus.prepared])
    summary = f"{count(len(lengths), 'conversation')} of up to {lengths.max():,} tokens"
    if max_tokens is None:
        return f"{summary} · none is too long, since the model states no limit"
    too_long = int((lengths > max_tokens).sum())
    summary += f" · {too_long:,} too long for data.max_tokens={max_tokens}"
    if not too_long:
        return summary
    left_out = sum(part.count_left_out() for part in corpus.prepared)
    return (
        f"{summary}\n{too_long - left_out:,} cut off there, "
        f"and {left_out:,} left out because no answer begins before that"
    )


def _marked(example: Example, chat: ChatEncoder) -> str:
    """Returns an example's text, with a line for each run of trained or untrained tokens."""
    pairs = zip(example.is_trained.tolist(), example.tokens.tolist(), strict=True)
    lines: list[str] = []
    for is_trained, run in itertools.groupby(pairs, key=lambda pair: pair[0]):
        if len(lines) == _MOST_PIECES:
            lines.append("…")
            break
        tokens = [token for _, token in run]
        text = _abridged(chat.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
        lines.append(f"⟦{text}⟧" if is_trained else text)
    return "\n".join(lines)


def _abridged(text: str) -> str:
    if len(text) > _LONGEST_PIECE:
        half = _LONGEST_PIECE // 2
        text = f"{text[:half]} … {text[-half:]}"
    return _printable(text)


def _printable(text: str) -> str:
    """Writes line ends, and whatever else a terminal would act on, as Python does."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
