"""Documents as tokens of a pretrained tokenizer, for fine-tuning."""

import os

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from trainer_app.errors import Refused
from trainer_app.recipes.checks import check_count
from trainer_app.recipes.hub import from_pretrained
from trainer_app.recipes.passages import cut, read_passages
from trainer_app.recipes.split import Split
from trainer_app.recipes.text import python_manual

IGNORED = -100


class TokenizedPassages(Dataset[Tensor]):
    """Samples of one passage's tokens, tokenized when asked for. Nothing is truncated; `pad` makes a batch."""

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
        self.passages = (
            cut(python_manual(), passage_bytes)
            if path is None
            else read_passages(path, text_field, passage_bytes)
        )
        if not self.passages:
            raise Refused(
                f"data.path={path} is empty.\nPoint it at text or JSON Lines, or a folder of them."
            )
        found = f"data.path={path} is cut into passages of up to data.passage_bytes={passage_bytes}"
        self.positions = Split(
            split, len(self.passages), val_fraction, test_fraction, max_held_out, found
        )
        self.tokenizer = from_pretrained("AutoTokenizer", "data.tokenizer", tokenizer)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: int) -> Tensor:
        passage = self.passages[self.positions[index]]
        tokens = self.tokenizer.encode(passage.text, verbose=False)
        end = self.tokenizer.eos_token_id
        if passage.ends_document and end is not None and tokens[-1:] != [end]:
            tokens.append(end)
        return torch.tensor(tokens or [end or 0])


def pad(samples: list[Tensor]) -> dict[str, Tensor]:
    """Pad on the right, to the longest sample. Padding is masked and has no label, so its token does not matter."""
    labels = pad_sequence(samples, batch_first=True, padding_value=IGNORED)
    return {
        "input_ids": labels.clamp(min=0),
        "attention_mask": (labels != IGNORED).long(),
        "labels": labels,
    }
