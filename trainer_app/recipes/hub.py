"""Loading from the Hugging Face hub, or from a folder in its format."""

import os
from typing import Any

from trainer_app.errors import Refused
from trainer_app.recipes.checks import import_extra


def from_pretrained(auto_class: str, key: str, name: str, **options: Any) -> Any:
    """`transformers.<auto_class>.from_pretrained(name)`, where `name` is the value of the config's `key`."""
    # Loader workers are forked, and each rank would draw its own progress bars.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    transformers = import_extra("transformers", "hf")
    transformers.logging.disable_progress_bar()
    try:
        return getattr(transformers, auto_class).from_pretrained(
            os.path.expanduser(str(name)), **options
        )
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise Refused(
            f"{key}={name} does not load: {cause}\n"
            "Name a causal language model on the Hugging Face hub, or a folder that save_pretrained wrote."
        ) from error
