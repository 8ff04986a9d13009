"""Turns documents into the tokens of a pretrained tokenizer, and pads those to batches."""

import os

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from trainer_app.errors import Refused
from trainer_app.recipes.common.builtin_text import python_manual
from trainer_app.recipes.common.checks import check_count
from trainer_app.recipes.common.split import Split
from trainer_app.recipes.finetune.hub import from_pretrained
from trainer_app.recipes.finetune.passages import Passage, Passages, cut, read_passages

IGNORED = -100  # the label of a position that has no loss


class TokenizedPassages(Dataset[Tensor]):
    """Samples of one passage's tokens. A passage is tokenized when it is asked for.

    Nothing is truncated, so the samples differ in length, and `pad` makes a batch of them. Without
    a `path`, the text is Python's manual.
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
    ) -> None:
        check_count("data.passage_bytes", passage_bytes, least=8)
        self.passages: list[Passage] | Passages
        if path is None:
            self.passages = cut(python_manual(), passage_bytes)
        else:
            self.passages = read_passages(path, text_field, passage_bytes)
        if not self.passages:
            raise Refused(
                f"data.path={path} is empty.\nPoint it at text or JSON Lines, or a folder of them."
            )
        summary = (
            f"data.path={path} is cut into passages of up to data.passage_bytes={passage_bytes}"
        )
        total = len(self.passages)
        self.positions = Split(split, total, val_fraction, test_fraction, max_held_out, summary)
        self.tokenizer = from_pretrained("AutoTokenizer", "data.tokenizer", tokenizer)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: int) -> Tensor:
        """Returns a passage's tokens, with the end-of-text token if it ends its document."""
        passage = self.passages[self.positions[index]]
        tokens = self.tokenizer.encode(passage.text, verbose=False)
        end_token = self.tokenizer.eos_token_id
        if passage.ends_document and end_token is not None and tokens[-1:] != [end_token]:
            tokens.append(end_token)
        if not tokens:  # A tokenizer may drop all of a passage, but a sample cannot be empty.
            tokens = [end_token or 0]
        return torch.tensor(tokens)


def pad(samples: list[Tensor]) -> dict[str, Tensor]:
    """Returns a batch of the samples, padded on the right to the longest one.

    Padding is masked and has no label, so it does not matter which token stands there.
    """
    labels = pad_sequence(samples, batch_first=True, padding_value=IGNORED)
    return {
        "input_ids": labels.clamp(min=0),
        "attention_mask": (labels != IGNORED).long(),
        "labels": labels,
    }
