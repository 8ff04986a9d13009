"""Tokenizes text into shards for `data=tokens`."""

import argparse
import os
import shlex
import sys
from pathlib import Path

from trainer_app.errors import Failed, Refused
from trainer_app.phrases import count
from trainer_app.recipes.tokens.writing import write_shards


def main(arguments: list[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    options = _parser().parse_args(arguments)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")  # Nothing forks here.
    folder = Path(options.folder).expanduser()
    try:
        written = write_shards(
            options.text, folder, options.tokenizer, options.text_field, options.shard_tokens
        )
    except Failed as error:
        # The readers name the trainer's keys, which are arguments here.
        message = str(error).replace("data.path: ", "").replace("data.path", "TEXT")
        print(f"error: {message.replace('data.text_field', '--text-field')}", file=sys.stderr)
        return 2 if isinstance(error, Refused) else 1

    path = shlex.quote(f"data.path={folder}")
    print(
        f"{count(written.tokens, 'token')} of {count(written.documents, 'document')} "
        f"from {count(written.files, 'file')} are in {count(written.shards, 'shard')}. To train:\n"
        f"python -m trainer_app data=tokens {path} model.vocab_size={written.vocab_size}"
    )
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m trainer_app.recipes.tokens", description=__doc__)
    parser.add_argument(
        "text", metavar="TEXT", help="a text, JSON, CSV, TSV or Parquet file, or a folder of them"
    )
    parser.add_argument("folder", metavar="SHARDS", help="a new folder for the .npy shards")
    parser.add_argument(
        "--tokenizer",
        default="openai-community/gpt2",
        help="its name on the Hugging Face hub, or its folder (default: %(default)s)",
    )
    parser.add_argument(
        "--text-field", default="text", help="the column that holds the text (default: %(default)s)"
    )
    parser.add_argument(
        "--shard-tokens",
        type=whole_number,
        default=100_000_000,
        help="the tokens in each shard, which memory holds (default: 1e8)",
    )
    return parser


def whole_number(text: str) -> int:
    """Reads a count from 1 to ten billion, such as 5000 or 1e8."""
    number = float(text)
    if not (1 <= number <= 1e10 and number.is_integer()):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1 to 1e10")
    return int(number)


if __name__ == "__main__":
    sys.exit(main())
