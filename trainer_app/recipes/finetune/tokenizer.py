"""Loads a tokenizer, with the chat template and the limit that go with it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer_app.errors import Refused
from trainer_app.recipes.common.hub import context_in, from_pretrained

_UNLIMITED = 10**9  # A tokenizer that knows no limit states one above this.


def load_tokenizer(key: str, name: str, chat_template: str | None) -> Any:
    """Returns the tokenizer that `key` names, with the template in that file if there is one."""
    tokenizer = from_pretrained("AutoTokenizer", key, name)
    if chat_template is None:
        return tokenizer
    try:
        path = Path(os.path.expanduser(str(chat_template)))
        tokenizer.chat_template = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise Refused(
            f"model.chat_template does not open: {error}.\nName a Jinja file, saved as UTF-8."
        ) from error
    return tokenizer


def context_of(name: str, tokenizer: Any) -> int | None:
    """Returns the context of the model that is stored with a tokenizer, or the tokenizer's own."""
    with suppress(Refused):
        return context_in(from_pretrained("AutoConfig", "data.tokenizer", name))
    if tokenizer.model_max_length < _UNLIMITED:
        return int(tokenizer.model_max_length)
    return None
