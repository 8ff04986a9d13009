"""Where `save_pretrained` writes its weights, and what a stream of `datasets` is made of."""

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


def is_stream(item: Any) -> bool:
    """Returns whether an object is a `datasets.IterableDataset`."""
    return _is_instance(item, "IterableDataset")


def is_shuffle_buffer(item: Any) -> bool:
    """Returns whether an object is the part of such a stream that its `shuffle` has added."""
    return _is_instance(item, "BufferShuffledExamplesIterable")


def _is_instance(item: Any, name: str) -> bool:
    cls = getattr(sys.modules.get("datasets.iterable_dataset"), name, None)
    return cls is not None and issubclass(type(item), cls)
