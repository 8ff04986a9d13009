"""Where `save_pretrained` writes its weights."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from trainer_app.compat.patching import replaced

# Each of these has imported `safetensors.torch.save_file` as `safe_save_file`.
_MODULES = ("transformers.modeling_utils", "peft.peft_model")


@contextmanager
def weights_saved_by(save_file: Callable[..., Any]) -> Iterator[None]:
    """Has the libraries that are imported call `save_file` in the place of safetensors' own."""
    with ExitStack() as stack:
        for name in sys.modules.keys() & _MODULES:
            stack.enter_context(replaced(sys.modules[name], "safe_save_file", save_file))
        yield
