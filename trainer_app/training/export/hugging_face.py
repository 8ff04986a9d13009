"""Finds a project's Hugging Face models and tokenizers, and writes them for `from_pretrained`."""

import sys
from pathlib import Path
from typing import Any

from torch import nn

from trainer_app.compat.hugging_face import weights_saved_by
from trainer_app.training.export import weights_file
from trainer_app.training.project import Project

# What prepares a model's inputs. They go by name, since transformers may not be installed.
_TOKENIZER_CLASSES = (
    "ProcessorMixin",
    "PreTrainedTokenizerBase",
    "ImageProcessingMixin",
    "FeatureExtractionMixin",
)


def is_in_use() -> bool:
    """Returns whether the user's code has imported any of the models of transformers."""
    return "transformers.modeling_utils" in sys.modules


def find_models(module: nn.Module, name: str = "") -> dict[str, Any]:
    """Returns the outermost submodules that have `save_pretrained`, by their dotted names."""
    if hasattr(type(module), "save_pretrained"):  # A wrapper may only pass the attribute on.
        return {name: module}
    models: dict[str, Any] = {}
    for child_name, child in module.named_children():
        models |= find_models(child, f"{name}.{child_name}".lstrip("."))
    return models


def find_tokenizers(project: Project) -> list[Any]:
    """Returns the tokenizers and processors that the module or the data module holds.

    Two of one kind would write the same files, so it takes the first of each, the module's first.
    """
    values: list[Any] = []
    for owner in project.module, project.datamodule:
        if owner is not None:
            values += [*vars(owner).values(), *dict(owner.hparams).values()]
    for submodule in project.module.modules():
        values += vars(submodule).values()

    by_kind: dict[str, Any] = {}
    for value in values:
        for cls in type(value).__mro__:
            if cls.__name__ in _TOKENIZER_CLASSES:
                by_kind.setdefault(cls.__name__, value)
    return list(by_kind.values())


def has_adapter(model: Any) -> bool:
    """Returns whether a model is PEFT's, whose `save_pretrained` writes only the adapter."""
    return any(cls.__name__ == "PeftModel" for cls in type(model).__mro__)


def merged(model: Any) -> Any | None:
    """Adds an adapter to the weights of its base, and returns that. Some kinds cannot be added."""
    if not hasattr(type(model.base_model), "merge_and_unload"):
        return None
    return model.merge_and_unload()


def write(model: Any, tokenizers: list[Any], folder: Path) -> None:
    """Writes the model and the tokenizers into one folder."""
    with weights_saved_by(weights_file.write):
        model.save_pretrained(folder)
    for each in tokenizers:
        each.save_pretrained(folder)
