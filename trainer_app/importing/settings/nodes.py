"""Copies the module, the data module and other `_target_` nodes into the experiment."""

import difflib
import re
from typing import Any

from trainer_app.config.kinds import is_node
from trainer_app.errors import Refused
from trainer_app.importing import classes
from trainer_app.importing.experiment import Experiment
from trainer_app.importing.parts import Parts, class_of, target_of
from trainer_app.importing.sources.source import Source
from trainer_app.importing.tree import Key, Tree, children, dotted, reference_to, walk

_WITH_OPTIMIZER = "trainer_app.recipes.lightning_cli.with_optimizer"
_ALWAYS_SHOWN = ("lr",)


def add_model_and_data(experiment: Experiment, source: Source, parts: Parts) -> None:
    """Sets `model` and `data.module`."""
    module_key: Key = ("model",)
    if "optimizer" in source.optimizer:
        experiment.set(("model", "_target_"), _WITH_OPTIMIZER)
        module_key = ("model", "module")
        experiment.notes.change(
            "the optimizer is model.optimizer, and the module's arguments are under model.module"
        )
    _add_part(experiment, parts.module, module_key)
    if "optimizer" in source.optimizer:
        for role, key in source.optimizer.items():
            copy_node(experiment, key, ("model", role))
    if parts.data:
        _add_part(experiment, parts.data, ("data", "module"))
    elif _lacks_loader(class_of(source.tree, parts.module)):
        experiment.notes.warn(
            "the source has no LightningDataModule, and the module has no train_dataloader().\n"
            "Before you train, give the file a data.train_dataset and a data.global_batch_size."
        )


def _lacks_loader(module_class: type | None) -> bool:
    return module_class is not None and "train_dataloader" not in classes.methods(module_class)


def _add_part(experiment: Experiment, source_key: Key, key: Key) -> None:
    copy_node(experiment, source_key, key)
    node = experiment.tree.get(key)
    node.pop("_partial_", None)  # The script would have called it.
    needed = classes.required(target_of(experiment.source, source_key))
    missing = [name for name in needed[len(node.get("_args_", [])) :] if name not in node]
    if missing:
        override = f"+{dotted(source_key)}.{missing[0]}"
        raise Refused(
            f"{node['_target_']} needs {', '.join(missing)}, which {dotted(source_key)} lacks.\n"
            f"Add it to this command: {override}=VALUE. For an attribute of the data module, "
            f"that is '{override}=${{datamodule:NAME}}'."
        )


def arguments(node: dict[str, Any]) -> dict[str, Any]:
    """Returns a node's entries without Hydra's keywords."""
    return {name: value for name, value in node.items() if not re.fullmatch(r"_\w+_", str(name))}


def copy_node(experiment: Experiment, source_key: Key, key: Key) -> None:
    """Copies a node, after checking it and the nodes in it."""
    _check(experiment, source_key)
    experiment.copy(source_key, key)


def _check(experiment: Experiment, key: Key) -> None:
    value = experiment.source.get(key)
    if is_node(value):
        try:
            _check_arguments(experiment, key, target_of(experiment.source, key))
        except classes.DoesNotImport as error:
            experiment.notes.warn(
                f"{dotted(key)} is {value['_target_']}, which does not import here: {error}.\n"
                "Install what it needs before you train."
            )
        if value.get("_recursive_") is False:
            return
    for name, _ in children(value):
        _check(experiment, (*key, name))


def _check_arguments(experiment: Experiment, key: Key, target: Any) -> None:
    """Refuses an argument that the target would refuse, unless it is harmless to drop."""
    node = experiment.source.get(key)
    known = classes.parameters(target)
    is_librarys = isinstance(target, type) and classes.is_librarys(target)
    for name, value in arguments(node).items():
        is_refused = not classes.accepts(target, name)
        if (
            is_librarys
            and name not in known
            and (name == "verbose" or is_refused and value is None)
        ):
            del node[name]
            experiment.leave_out((*key, name), f"the installed {target.__name__} does not take it")
        elif is_refused:
            nearest = difflib.get_close_matches(name, known, n=1)
            fix = f"Did you mean {nearest[0]}?" if nearest else "Remove it."
            raise Refused(
                f"{dotted(key)} has {name}, which {node['_target_']} does not take.\n{fix}"
            )


def is_default(target: Any, name: str, value: Any) -> bool:
    """Returns whether an argument has the value that it would have anyway."""
    parameter = classes.parameters(target).get(name)
    if parameter is None:
        return False
    default = parameter.default
    if is_node(value) and value["_target_"] == "builtins.tuple":
        value = value["_args_"][0]
    if isinstance(default, tuple):
        default = list(default)
    is_comparable = default is None or type(default) in (str, int, float, bool, list)
    return (
        is_comparable and isinstance(value, bool) == isinstance(default, bool) and value == default
    )


def drop_library_defaults(tree: Tree, key: Key = ()) -> None:
    """Removes the arguments that torch's and Lightning's classes have by default."""
    node = tree.get(key)
    if is_node(node) and node.get("_recursive_") is False:
        return  # The project's code gets the nodes below as mappings, and may read any entry.
    if key and _is_read_as_a_mapping(tree, key):
        return
    cls = class_of(tree, key)
    if cls and classes.is_librarys(cls):
        for name, value in arguments(node).items():
            is_referred_to = f".{name}}}" in str(tree.root)
            if name not in _ALWAYS_SHOWN and not is_referred_to and is_default(cls, name, value):
                del node[name]
    for name, _ in children(node):
        drop_library_defaults(tree, (*key, name))


def _is_read_as_a_mapping(tree: Tree, key: Key) -> bool:
    """Returns whether an interpolation names a node, in a config that leaves some nodes unbuilt."""
    text = str(tree.root)
    return "'_recursive_': False" in text and reference_to(key) in text


def keep_hydras_conversion(experiment: Experiment, key: Key) -> None:
    """Has a node get its mappings and lists as Hydra passes them, as DictConfig and ListConfig."""
    node = experiment.tree.get(key)
    if not is_node(node) or "_convert_" in node:
        return
    cls = class_of(experiment.tree, key)
    if cls and classes.is_lightnings(cls):
        return
    values = [experiment.tree.get(experiment.tree.origin(inner)) for inner, _ in walk(node, key)]
    has_containers = any(isinstance(value, dict | list) and not is_node(value) for value in values)
    if has_containers or any(is_node(each) and each.get("_recursive_") is False for each in values):
        experiment.tree.set(key, {"_target_": node["_target_"], "_convert_": "none"} | node)
