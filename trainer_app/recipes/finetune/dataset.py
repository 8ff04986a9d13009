"""Turns documents and conversations into a pretrained tokenizer's tokens, and pads batches."""

import hashlib
import os
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from trainer_app.errors import Refused
from trainer_app.recipes.common.builtin_text import python_manual
from trainer_app.recipes.common.checks import check_count
from trainer_app.recipes.common.split import Split
from trainer_app.recipes.finetune import notes
from trainer_app.recipes.finetune.chat import ChatEncoder, Example
from trainer_app.recipes.finetune.corpus import Corpus
from trainer_app.recipes.finetune.passages import Passage, cut
from trainer_app.recipes.finetune.tokenizer import context_of, load_tokenizer

IGNORED = -100  # the label of a position that has no loss

Sample = Tensor | dict[str, Tensor]
"""A passage's tokens, or a conversation's `input_ids` and `labels`."""


class TokenizedPassages(Dataset[Sample]):
    """Samples of one passage of a document, or of one conversation.

    A passage is tokenized when it is asked for, and none is truncated. A conversation is cut off
    after `max_tokens`, which is the model's context if it is None. The samples differ in length,
    and `pad` makes a batch of them. Without a `path`, the text is Python's manual.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        split: str = "train",
        tokenizer: str = "distilbert/distilgpt2",
        text_field: str = "text",
        passage_bytes: int = 512,
        val_fraction: float = 0.02,
        test_fraction: float = 0.02,
        max_held_out: int | None = 1024,
        max_tokens: int | None = None,
        chat_template: str | None = None,
    ) -> None:
        check_count("data.passage_bytes", passage_bytes, least=8)
        self.text_field = str(text_field)
        self.tokenizer = load_tokenizer("data.tokenizer", tokenizer, chat_template)
        limit = _token_limit(max_tokens, context_of(tokenizer, self.tokenizer))
        self.chat = ChatEncoder(self.tokenizer, tokenizer, limit)
        self.passages: list[Passage] | Corpus
        if path is None:
            self.passages = cut(python_manual(), passage_bytes)
        else:
            self.passages = Corpus(path, self.text_field, passage_bytes, self.chat)
            _check_not_empty(self.passages, path, limit)
        summary = f"data.path={path} is cut into conversations, or passages of up to "
        summary += f"data.passage_bytes={passage_bytes}"
        total = len(self.passages)
        self.positions = Split(split, total, val_fraction, test_fraction, max_held_out, summary)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: int) -> Sample:
        sample = self.passages[self.positions[index]]
        if isinstance(sample, Example):
            tokens = torch.tensor(sample.tokens, dtype=torch.long)
            labels = tokens.where(torch.tensor(sample.is_trained), IGNORED)
            return {"input_ids": tokens, "labels": labels}
        return self._tokens_of(sample)

    def trainer_app_notes(self, samples: int | None) -> list[tuple[str, str]]:
        """Returns what the plan says of the files and the conversations."""
        if not isinstance(self.passages, Corpus):
            return []
        return notes.describe(self.passages, self.text_field, self.chat)

    def trainer_app_state(self, epoch: int, samples: int) -> dict[str, Any]:
        """Returns what must stay the same on a resume, and that the config does not show."""
        facts = {}
        if isinstance(self.passages, Corpus) and self.passages.has_conversations():
            template = ascii(self.tokenizer.chat_template).encode()
            facts["the chat template's hash"] = hashlib.sha256(template).hexdigest()[:8]
        return {"facts": facts}

    def _tokens_of(self, passage: Passage) -> Tensor:
        """Returns a passage's tokens, with the end-of-text token if it ends its document."""
        tokens = self.tokenizer.encode(passage.text, verbose=False)
        end_token = self.tokenizer.eos_token_id
        if passage.ends_document and end_token is not None and tokens[-1:] != [end_token]:
            tokens.append(end_token)
        if not tokens:  # A tokenizer may drop all of a passage, but a sample cannot be empty.
            tokens = [end_token or 0]
        return torch.tensor(tokens)


def pad(samples: list[Sample]) -> dict[str, Tensor]:
    """Returns a batch of the samples, padded on the right to the longest one.

    Padding is masked and has no label, so it does not matter which token stands there.
    """
    all_tokens = [each["input_ids"] if isinstance(each, dict) else each for each in samples]
    all_labels = [each["labels"] if isinstance(each, dict) else each for each in samples]
    tokens = pad_sequence(all_tokens, batch_first=True, padding_value=IGNORED)
    return {
        "input_ids": tokens.clamp(min=0),
        "attention_mask": (tokens != IGNORED).long(),
        "labels": pad_sequence(all_labels, batch_first=True, padding_value=IGNORED),
    }


def _token_limit(max_tokens: int | None, context: int | None) -> int | None:
    if max_tokens is None:
        return context
    check_count("data.max_tokens", max_tokens, least=2)
    if context is not None and max_tokens > context:
        raise Refused(
            f"data.max_tokens={max_tokens} is more than the {context} tokens that the model takes."
            "\nLower it, or leave it at null."
        )
    return max_tokens


def _check_not_empty(corpus: Corpus, path: object, max_tokens: int | None) -> None:
    if len(corpus):
        return
    if any(part.count_left_out() for part in corpus.prepared):
        raise Refused(
            f"no conversation in data.path={path} has an answer within its first {max_tokens} "
            "tokens.\nRaise data.max_tokens, or shorten the prompts."
        )
    raise Refused(
        f"data.path={path} is empty.\n"
        "Point it at a text, JSON, CSV, TSV or Parquet file, or a folder of them."
    )
