"""Makes the interpolations of copied values mean in the experiment what they meant in the source.

A reference follows the key that it names. A key that has no place among ours is carried along at
the top level. Where neither works, the value itself is written down.
"""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from trainer_app.config import secrets
from trainer_app.config.resolving import UNKNOWN_RESOLVER
from trainer_app.config.schema import Config, declared_fields
from trainer_app.errors import Refused
from trainer_app.importing.experiment import Experiment
from trainer_app.importing.sources.providers import Providers, resolvers_in
from trainer_app.importing.tree import (
    REFERENCE,
    Key,
    Unresolved,
    as_written,
    dotted,
    is_interpolation,
    is_within,
    reference_to,
    referred_key,
    walk,
)

_OUR_NAMES = {field.name for field in declared_fields(Config)}
_RESERVED_NAMES = _OUR_NAMES | {"defaults", "hydra", "experiment", "debug"}
_UNSET_VARIABLE = re.compile(r"Environment variable '(\w+)' not found")


def relocate(experiment: Experiment, providers: Providers) -> None:
    """Rewrites every interpolation, and checks that each gives the source's value."""
    _Relocation(experiment, providers).run()


class _Relocation:
    def __init__(self, experiment: Experiment, providers: Providers) -> None:
        self._experiment = experiment
        self._tree = experiment.tree
        self._providers = providers
        self._resolve_in_source = experiment.source.resolver()
        self._source_keys: dict[Key, Key] = {}  # of the interpolations seen so far, by our key
        self._fixed: dict[str, list[str]] = {}  # the keys whose values were written down, by reason
        self._fixed_keys: list[Key] = []

    def run(self) -> None:
        while pending := list(self._pending()):
            for source_key, key in pending:
                self._source_keys[key] = source_key
                self._rewrite(source_key, key)
        self._fix_what_differs()
        self._drop_unused_helpers()
        for reason, keys in self._fixed.items():
            self._experiment.notes.change(
                f"{', '.join(keys)}: fixed at the present value, {reason}"
            )

    def _pending(self) -> Iterator[tuple[Key, Key]]:
        seen = set(self._source_keys)
        for source_root, root in list(self._experiment.moves.items()):
            for inner, value in walk(self._tree.get(root)):
                key = (*root, *inner)
                is_done = key in seen or any(is_within(key, each) for each in self._fixed_keys)
                if (is_interpolation(value) or value == "???") and not is_done:
                    seen.add(key)
                    yield (*source_root, *inner), key

    def _rewrite(self, source_key: Key, key: Key) -> None:
        text = self._tree.get(key)
        if self._resolves(source_key) and (reason := self._reason_to_fix(text, source_key)):
            self._fix(source_key, key, reason)
            return

        def follow(match: re.Match[str]) -> str:
            target = referred_key(match, source_key)
            if not self._experiment.source.has(target):
                return match[0]
            new_target = self._place_of(target)
            if match[1] and referred_key(match, key) == new_target:
                return match[0]
            return reference_to(new_target)

        self._tree.set(key, REFERENCE.sub(follow, text))

    def _resolves(self, source_key: Key) -> bool:
        """Returns false if the value needs a variable that is not set. Other faults are refused."""
        try:
            self._resolve_in_source(source_key)
        except Unresolved as error:
            if unset := _UNSET_VARIABLE.search(str(error)):
                self._experiment.notes.warn(
                    f"the variable {unset[1]} is not set, and no module was found to set it."
                    f"{self._providers.failures()}\nExport it before you train."
                )
                return False
            raise self._refusal(source_key, str(error)) from None
        return True

    def _refusal(self, source_key: Key, cause: str) -> Refused:
        key = dotted(self._experiment.source.origin(source_key))
        if unknown := UNKNOWN_RESOLVER.search(cause):
            return Refused(
                f"{key} needs the resolver {unknown[1]}, and no module was found to register it."
                f"{self._providers.failures()}\nAdd it to this command: imports=[my.module]."
            )
        if self._experiment.source.get(self._experiment.source.origin(source_key)) == "???":
            return Refused(f"{key} has no value.\nAdd one to this command: {key}=VALUE.")
        return Refused(f"{key} cannot be resolved: {cause}.\nCorrect it, or add {key}=VALUE here.")

    def _reason_to_fix(self, text: str, source_key: Key) -> str | None:
        targets = [referred_key(match, source_key) for match in REFERENCE.finditer(text)]
        if any(target in self._experiment.layout_keys for target in targets):
            return "so that another layout is the same run"
        if re.search(r"\$\{\s*now\s*:", text):
            return "since a new time at each start would keep the run from resuming"
        for name in resolvers_in(text):
            if file := self._providers.script_only.get(name):
                return f"since only running {file} registers the resolver {name}"
        return None

    def _place_of(self, target: Key) -> Key:
        """Returns our key for one of the source's, and copies its value there if it has none."""
        moves = self._experiment.moves
        for source_root in sorted(moves, key=len, reverse=True):
            place = (*moves[source_root], *target[len(source_root) :])
            if is_within(target, source_root) and self._tree.has(place):
                return place

        name = target[0]
        if name in _RESERVED_NAMES:
            name = f"project_{name}"
        place = (name, *target[1:])
        indices = [depth for depth, part in enumerate(target) if isinstance(part, int)]
        length = min(indices, default=len(target))  # A list is copied whole.
        self._experiment.copy(target[:length], place[:length])
        # The copy has replaced whatever was rewritten below that key.
        for key in [key for key in self._source_keys if is_within(key, place[:length])]:
            del self._source_keys[key]
        self._fixed_keys = [key for key in self._fixed_keys if not is_within(key, place[:length])]
        return place

    def _fix_what_differs(self) -> None:
        """Catches what reads other keys without naming them plainly, such as `${oc.select:a}`."""
        while True:
            resolve = self._tree.resolver()
            differing = [key for key in self._source_keys if self._differs(key, resolve)]
            if not differing:
                return
            # A plain reference comes right by itself, once the value that it names has.
            causes = [key for key in differing if not REFERENCE.fullmatch(self._tree.get(key))]
            for key in causes or differing:
                self._fix(self._source_keys[key], key, "since the keys that it reads have moved")

    def _differs(self, key: Key, resolve: Callable[[Key], Any]) -> bool:
        try:
            expected = self._resolve_in_source(self._source_keys[key])
        except Unresolved:
            return False
        if not _is_plain(expected):
            return False
        try:
            return bool(resolve(key) != expected)
        except Unresolved:
            return True

    def _fix(self, source_key: Key, key: Key, reason: str) -> None:
        value = self._resolve_in_source(source_key)
        if not _is_plain(value):
            raise Refused(
                f"{dotted(source_key)} resolves to a {type(value).__name__}, which a file cannot "
                f"hold.\nAdd a plain value to this command: {dotted(source_key)}=VALUE."
            )
        self._tree.set(key, secrets.map_strings(as_written(value), _without_this_folder))
        self._fixed.setdefault(reason, []).append(dotted(source_key))
        self._source_keys.pop(key)
        self._fixed_keys.append(key)

    def _drop_unused_helpers(self) -> None:
        """Removes the keys that were carried along for a value that has been fixed since."""
        while True:
            named = set(re.findall(r"\$\{\s*([\w-]+)", str(self._tree.root)))
            unused = set(self._tree.root) - _OUR_NAMES - named
            if not unused:
                return
            for name in unused:
                del self._tree.root[name]


def _is_plain(value: Any) -> bool:
    kinds = (dict, list, str, int, float, bool, type(None))
    return all(type(each) in kinds for _, each in walk(value))


def _without_this_folder(text: str) -> str:
    if text == os.getcwd() or text.startswith(os.getcwd() + os.sep):
        return "${hydra:runtime.cwd}" + text.removeprefix(os.getcwd())
    return text
