"""Finds and seeds the random generators that a user's objects hold, as Albumentations' do.

Seeding the global generators does not reach these. Left alone, each rank and each worker would
draw the same numbers from its own copy.
"""

import functools
import inspect
import logging
import pickle
import random
import site
import sysconfig
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from trainer_app.data import seeds
from trainer_app.distributed.group import Group

_GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_GLOBAL_GENERATORS = (
    torch.default_generator,
    np.random.random.__self__,  # type: ignore[attr-defined]
    random.random.__self__,  # type: ignore[attr-defined]
)
_LEAF_TYPES: tuple[type, ...] = (
    *(str, bytes, int, float, type(None), np.ndarray, torch.Tensor),
    *(ModuleType, type, logging.Logger, random.SystemRandom, *weakref.ProxyTypes),
)
# Their objects lead to everything in the process, and to no generator that loading draws from.
_SKIPPED_PACKAGES = ("pytorch_lightning.trainer.", "trainer_app.data.", "trainer_app.training.")
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages())
_LOADING_METHODS = ("__getitem__", "__getitems__", "__iter__", "__call__")
_MAX_ITEMS = 200  # A longer list or dict holds samples, unless its items are data sets.


class HeldGenerators:
    """The generators that can be reached from some objects.

    Generators that are in the same state get the same seeds, so that a pair which is meant to draw
    alike, as for an image and its mask, still does.
    """

    def __init__(self, generators: list[Any]) -> None:
        self._generators = generators
        first_in_state: dict[bytes, int] = {}
        self._streams = [
            first_in_state.setdefault(state, number) for number, state in enumerate(self.states())
        ]

    @classmethod
    def of(cls, *roots: Any) -> "HeldGenerators":
        """Searches the objects, and what they hold."""
        return cls(list(_find(roots, skipped=())))

    @classmethod
    def of_model(cls, module: torch.nn.Module) -> "HeldGenerators":
        """Searches a model, without the data that it may hold too."""
        return cls(list(_find([module], skipped=(Dataset, Sampler, DataLoader))))

    @classmethod
    def with_global_ones(cls, *roots: Any) -> "HeldGenerators":
        """Searches the objects, and adds the generators of Python, NumPy and torch."""
        return cls([*_find(roots, skipped=()), *_GLOBAL_GENERATORS])

    def __len__(self) -> int:
        return len(self._generators)

    def only(self, numbers: Iterable[int]) -> "HeldGenerators":
        """Returns the generators at those places in `states`."""
        wanted = set(numbers)
        numbered = enumerate(self._generators)
        return HeldGenerators([generator for number, generator in numbered if number in wanted])

    def seed(self, number: int) -> None:
        """Seeds each generator with a number of its own, which follows from this one."""
        for generator, stream in zip(self._generators, self._streams, strict=True):
            _seed(generator, seeds.derive(number, stream))

    def states(self) -> list[bytes]:
        """Returns each generator's state, in a form that `==` compares."""
        return [pickle.dumps(_get_state(generator)) for generator in self._generators]

    def state_dict(self, numbers: Iterable[int]) -> dict[int, Any]:
        """Returns the states of the generators at those places."""
        return {
            number: _get_state(self._generators[number])
            for number in sorted(numbers)
            if number < len(self)
        }

    def load_state_dict(self, states: dict[int, Any]) -> None:
        """Puts generators in the states that `state_dict` has returned."""
        for number, state in states.items():
            _set_state(self._generators[number], state)

    @contextmanager
    def noting_draws(self, drawn: set[int]) -> Iterator[None]:
        """Adds to `drawn` the places of the generators that the block advances."""
        others = [number for number in range(len(self)) if number not in drawn]
        before = [pickle.dumps(_get_state(self._generators[number])) for number in others]
        yield
        for number, state in zip(others, before, strict=True):
            if state != pickle.dumps(_get_state(self._generators[number])):
                drawn.add(number)

    def differ_by_rank(self, group: Group) -> bool:
        """Returns whether the ranks' generators are in different states. All must call it."""
        return len(set(group.all_gather(seeds.derive(self.states())))) > 1

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Puts the generators back on exit, as they were on entry."""
        states = [_get_state(generator) for generator in self._generators]
        try:
            yield
        finally:
            for generator, state in zip(self._generators, states, strict=True):
                _set_state(generator, state)


def all_states(held: HeldGenerators) -> object:
    """Returns the state of those generators and of the host's global ones, for `==`."""
    return held.states(), seeds.python_and_numpy_state(), torch.get_rng_state().numpy().tobytes()


# The four kinds of generator


def _seed(generator: Any, number: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(number).state
    elif isinstance(generator, np.random.RandomState):
        generator.seed(number % 2**32)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(number)
    else:
        generator.seed(number)


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    return generator.getstate()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state))
    else:
        generator.setstate(state)


# The search


def _find(roots: Iterable[Any], skipped: tuple[type, ...]) -> Iterator[Any]:
    """Yields each generator once, in an order that is the same in every process."""
    return (item for item in reachable(roots, skipped) if isinstance(item, _GENERATOR_TYPES))


def reachable(roots: Iterable[Any], skipped: tuple[type, ...] = ()) -> Iterator[Any]:
    """Yields the objects and all that they hold, but for samples and objects of those types."""
    seen = {id(generator): generator for generator in _GLOBAL_GENERATORS}
    queue = deque(roots)
    while queue:
        item = queue.popleft()
        if issubclass(type(item), (*_LEAF_TYPES, *skipped)) or id(item) in seen:
            continue
        seen[id(item)] = item
        yield item
        if not isinstance(item, _GENERATOR_TYPES):
            queue.extend(_held_by(item))


def _held_by(item: Any) -> Iterable[Any]:
    """Returns the objects that one refers to."""
    if isinstance(item, FunctionType):
        return _held_by_function(item)
    if isinstance(item, MethodType):
        return item.__self__, item.__func__
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if inspect.isbuiltin(item):
        return [item.__self__]  # as in `self.noise = generator.normal`
    if isinstance(item, dict):
        return _unless_samples(dict.values(item))  # A subclass's own method may load its values.
    if type(item) in (list, tuple):
        return _unless_samples(item)
    if isinstance(item, list | tuple):
        return [*_unless_samples(item), *_attributes(item)]
    if str(type(item).__module__).startswith(_SKIPPED_PACKAGES):
        return ()
    return _attributes(item)


def _unless_samples(items: Collection[Any]) -> Iterable[Any]:
    if len(items) <= _MAX_ITEMS or isinstance(next(iter(items)), Dataset | torch.nn.Module):
        return items
    return ()


def _attributes(item: Any) -> list[Any]:
    """Returns an object's attributes, the generators of its class, and the methods that load."""
    cls: type = type(item)
    values: list[Any] = []
    if cls.__dictoffset__:
        values += vars(item).values()
    slots, members = _class_members(cls)
    for slot in slots:
        with suppress(AttributeError):  # It has not been set.
            values.append(slot.__get__(item))
    return values + members


@functools.cache
def _class_members(cls: type) -> tuple[list[Any], list[Any]]:
    """Returns the slots of a class, and its members that are generators or may draw from one."""
    slots = []
    members = []
    for base in cls.__mro__:
        for name, member in vars(base).items():
            if inspect.ismemberdescriptor(member) and "__slots__" in vars(base):
                slots.append(member)
            elif name in _LOADING_METHODS or isinstance(member, _GENERATOR_TYPES):
                members.append(member)
    return slots, members


def _held_by_function(function: FunctionType) -> list[Any]:
    """Returns a function's closure, its defaults, and the globals that its code names."""
    values: list[Any] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is empty.
            values.append(cell.cell_contents)
    named = _named_globals(function.__code__, function.__globals__)
    if function.__code__.co_filename.startswith(_LIBRARY_FOLDERS):  # which lead on without end
        named = [value for value in named if issubclass(type(value), _GENERATOR_TYPES)]
    return values + named


def _named_globals(code: CodeType, namespace: Mapping[str, Any]) -> list[Any]:
    values = [namespace[name] for name in code.co_names if name in namespace]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # a lambda or a comprehension
            values += _named_globals(constant, namespace)
    return values
