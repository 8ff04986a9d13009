"""Loads from the Hugging Face hub, or from a folder in its format."""

import os
from typing import Any

from trainer_app.errors import Refused
from trainer_app.recipes.common.checks import import_extra


def from_pretrained(auto_class: str, key: str, name: str, **options: Any) -> Any:
    """Returns `transformers.<auto_class>.from_pretrained(name, **options)`.

    `name` is the value of the config's `key`, which the message names if it does not load.
    """
    # A tokenizer's threads would not survive the fork of a loader's workers.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    transformers = import_extra("transformers", "hf")
    transformers.logging.disable_progress_bar()  # Each rank would draw its own.
    name_or_folder = os.path.expanduser(str(name))
    try:
        return getattr(transformers, auto_class).from_pretrained(name_or_folder, **options)
    except (OSError, ValueError) as error:
        first_line = str(error).strip().partition("\n")[0]
        raise Refused(
            f"{key}={name} does not load: {first_line}\n"
            "Name a causal language model on the Hugging Face hub, "
            "or a folder that save_pretrained wrote."
        ) from error


def context_in(config: Any) -> int | None:
    """Returns the most tokens that a model of this config takes, if it has a limit."""
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    if context is None or context <= 0:
        return None
    return int(context)
