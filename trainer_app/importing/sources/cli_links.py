"""Turns LightningCLI's `link_arguments` into interpolations."""

import ast
from contextlib import suppress
from typing import Any

from trainer_app.config.kinds import is_node
from trainer_app.errors import Refused
from trainer_app.importing import classes
from trainer_app.importing.notes import Notes
from trainer_app.importing.sources import expressions
from trainer_app.importing.sources.cli_merging import without_sections
from trainer_app.importing.sources.cli_script import Link
from trainer_app.importing.tree import Key, Tree, as_written, dotted, reference_to


def apply(link: Link, tree: Tree, typed_keys: list[Key], notes: Notes) -> None:
    """Sets a link's target, unless the user has typed a value for it."""
    target = tuple(without_sections(link.target))
    if target in typed_keys:
        return
    for owner in _owners(tree, target):
        key = (*owner, target[-1])
        values = [_source_value(link, source, key, tree) for source in link.sources]
        tree.set(key, _computed(link, values, key, tree, notes))


def _owners(tree: Tree, target: Key) -> list[Key]:
    """Returns the objects that take the argument. The target may name a list of them."""
    parent = target[:-1]
    if parent == ("trainer",):
        return [parent]
    keys = [parent]
    if isinstance(tree.get(parent), list):
        keys = [(*parent, number) for number in range(len(tree.get(parent)))]
    owners = []
    for key in keys:
        node = tree.get(key)
        if not is_node(node):
            if isinstance(node, dict):
                owners.append(key)
            continue
        with suppress(classes.DoesNotImport):
            if target[-1] in classes.parameters(classes.load(node["_target_"])):
                owners.append(key)
    return owners


def _source_value(link: Link, source: str, target: Key, tree: Tree) -> Any:
    key = tuple(without_sections(source))
    if link.on_instantiate:
        if key[0] != "data" or target[0] == "data":
            raise _needs_a_value(link, target)
        return "${datamodule:" + dotted(key[1:]) + "}"
    if not tree.has(key):
        tree.set(key, _default_at(key, tree, link, target))
    return reference_to(key)


def _default_at(key: Key, tree: Tree, link: Link, target: Key) -> Any:
    """Returns the default of an argument that the config leaves out."""
    owner = tree.get(key[:-1])
    path = owner["_target_"] if is_node(owner) else None
    if key[:-1] == ("trainer",):
        path = "pytorch_lightning.Trainer"
    if len(key) == 1:
        return None  # an option of the script that has no default
    if path:
        with suppress(classes.DoesNotImport, KeyError):
            default = classes.parameters(classes.load(path))[key[-1]].default
            if isinstance(default, tuple):
                return {"_target_": "builtins.tuple", "_args_": [list(default)]}
            if _is_plain(default):
                return default
    raise _needs_a_value(link, target)


def _computed(link: Link, values: list[Any], target: Key, tree: Tree, notes: Notes) -> Any:
    """Returns the linked value, after the link's `compute_fn` if it has one."""
    if link.function is None:
        return values[0]
    with suppress(expressions.NotConstant, Refused, classes.DoesNotImport):
        return {"_target_": expressions.dotted_path(link.function, link.file), "_args_": values}
    if link.on_instantiate:
        raise _needs_a_value(link, target)

    # A lambda has no import path, so its result is written down.
    try:
        arguments = [tree.resolve(tuple(without_sections(source))) for source in link.sources]
        function = eval(compile(ast.Expression(link.function), link.file.path, "eval"), {})
        result = function(*arguments)
    except Exception:
        raise _needs_a_value(link, target) from None
    if not _is_plain(result):
        raise _needs_a_value(link, target)
    notes.change(f"{dotted(target)} is fixed at what its link computes from {link.sources[0]}")
    return as_written(result)


def _is_plain(value: Any) -> bool:
    return value is None or type(value) in (str, int, float, bool, list)


def _needs_a_value(link: Link, target: Key) -> Refused:
    return Refused(
        f"{link.file} links {' and '.join(link.sources)} to {link.target} in a way that a config "
        f"cannot say.\nAdd its value to this command: {dotted(target)}=VALUE. For an attribute of "
        f"the data module, that is '{dotted(target)}=${{datamodule:NAME}}'."
    )
