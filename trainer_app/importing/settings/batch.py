"""Works out how many samples the source takes in one optimizer step."""

import math
import re
from contextlib import suppress

from trainer_app.config.kinds import COUNT
from trainer_app.importing import classes
from trainer_app.importing.experiment import Experiment
from trainer_app.importing.parts import Parts, class_of
from trainer_app.importing.settings import loader_code
from trainer_app.importing.settings.layout import Layout
from trainer_app.importing.tree import Key, Tree, Unresolved, dotted, walk

_BATCH_SIZE = re.compile(r"batch_?size|(^|[._])(bs|bsz|batch)($|\.)", re.IGNORECASE)
_NOT_TRAINING = re.compile(r"(^|[._])(val|valid|validation|eval|test|predict|infer\w*)($|[._])")


def add(experiment: Experiment, parts: Parts, layout: Layout) -> str:
    """Sets `data.global_batch_size`, or else the batches in a step. Returns how it was found."""
    owner = parts.data or parts.module
    code = loader_code.LoaderCode(class_of(experiment.source, owner))
    if code.makes_own_batches:
        return _count_batches(experiment, parts, layout, "the loader makes its own batches")
    found = _batch_size(experiment.source, owner, code)
    if found is None:
        reason = "no one setting was found to be the batch size"
        return _count_batches(experiment, parts, layout, reason)

    label, size, key = found
    factors = {name: n for name, n in layout.counts.items() if name not in code.divides_by}
    total = size * math.prod(factors.values())
    sum_text = _product(f"{label} {size}", factors)
    if code.divides_by:
        sum_text += ", which the code divides among the devices itself"
    if key:
        stated = _before_division(experiment.source, key, layout, factors)
        if 0 < stated - total < math.prod(factors.values()):
            sum_text = f"the source rounds it down to {total}: {sum_text}"
            total = stated

    experiment.set(("data", "global_batch_size"), total)
    if layout.accumulation > 1:
        microbatches = layout.ranks * layout.accumulation
        experiment.set(("data", "per_device_batch_size"), math.ceil(total / microbatches))
    if layout.takes_all_devices and "devices" in factors and not _reads(experiment, key, layout):
        _warn_of_unknown_devices(experiment, parts, layout, f"The global batch of {total} is")
    return f"{total} per step ({sum_text})"


def _product(first: str, factors: dict[str, int]) -> str:
    terms = [f"{name} {count}" for name, count in factors.items() if count > 1]
    return " × ".join([first, *terms])


def _count_batches(experiment: Experiment, parts: Parts, layout: Layout, reason: str) -> str:
    """Keeps the number of the loader's batches in a step, whatever they hold."""
    count = layout.ranks * layout.accumulation
    if count > 1:
        experiment.set(("data", "microbatches_per_step"), count)
        if layout.takes_all_devices:
            _warn_of_unknown_devices(experiment, parts, layout, f"The step of {count} batches is")
        return f"{count} of the loader's batches per step ({reason})"
    experiment.notes.warn(
        f"{reason}, so a step takes one batch on each device, and grows with their number.\n"
        "For the same run on any layout, set data.microbatches_per_step."
    )
    return "one of the loader's batches per step and device"


def _warn_of_unknown_devices(
    experiment: Experiment, parts: Parts, layout: Layout, subject: str
) -> None:
    key = dotted(layout.keys.get("devices", (*(parts.trainer or ("trainer",)), "devices")))
    experiment.notes.warn(
        f"the source uses as many GPUs as the machine has. {subject} that of one.\n"
        f"If you trained on more, import again with their number, as in ++{key}=8."
    )


def _batch_size(
    tree: Tree, owner: Key, code: loader_code.LoaderCode
) -> tuple[str, int, Key | None] | None:
    """Returns the training batch size's name and value, and its key if the config has it."""
    if code.constant_size:
        return "batch_size in the code", code.constant_size, None
    sizes: dict[str, tuple[int, Key | None]] = {}
    for name, parameter in classes.parameters(class_of(tree, owner) or object).items():
        if COUNT.accepts(parameter.default) and not tree.has((*owner, name)):
            sizes[name] = (parameter.default, None)
    for name, key in _settings(tree, owner):
        if _BATCH_SIZE.search(name) or name in code.size_names:
            with suppress(Unresolved, ValueError):
                sizes[name] = (COUNT.read(tree.resolve(key)), key)

    names = [name for name in sizes if name in code.size_names]
    if not names:
        names = [name for name in sizes if _BATCH_SIZE.search(name)]
        names = [name for name in names if "train" in name] or names
    names = [name for name in names if not _NOT_TRAINING.search(name)]
    if len({sizes[name][0] for name in names}) != 1 or code.changes_size:
        return None
    size, found_key = sizes[names[0]]
    return dotted((*owner, names[0])), size, found_key


def _settings(tree: Tree, owner: Key, prefix: Key = ()) -> list[tuple[str, Key]]:
    """Returns the dotted names and the keys below a node, and in the sections that it names."""
    found = []
    for inner, _ in walk(tree.get(owner)):
        key = (*owner, *inner)
        origin = tree.origin(key)
        if origin != key and isinstance(tree.get(origin), dict) and len(prefix) < 4:
            found += _settings(tree, origin, (*prefix, *inner))
        else:
            found.append((dotted((*prefix, *inner)), key))
    return found


def _before_division(tree: Tree, key: Key, layout: Layout, factors: dict[str, int]) -> int:
    """Returns 512 for `512 // ${trainer.devices}`, times the factors that it does not divide by."""
    probe = tree.copy()
    remaining = dict(factors)
    size = COUNT.read(tree.resolve(key))
    for name in factors.keys() & layout.keys.keys():
        _set_count(probe, layout.keys[name], 1)
        with suppress(Unresolved, ValueError):
            undivided = COUNT.read(probe.resolve(key))
            if undivided != size:
                size = undivided
                del remaining[name]
    return size * math.prod(remaining.values())


def _reads(experiment: Experiment, key: Key | None, layout: Layout) -> bool:
    """Returns whether the batch size is computed from the number of devices."""
    if key is None or "devices" not in layout.keys:
        return False
    probe = experiment.source.copy()
    _set_count(probe, layout.keys["devices"], 2)
    try:
        return bool(probe.resolve(key) != experiment.source.resolve(key))
    except Unresolved:
        return True


def _set_count(tree: Tree, key: Key, count: int) -> None:
    if isinstance(tree.get(key), list):
        tree.set(key, list(range(count)))
    else:
        tree.set(key, count)
