"""Sends the caller's objects to ranks in other processes, and takes the trained weights back."""

import os
import pickle
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from trainer_app import given
from trainer_app.api import weights
from trainer_app.api.objects import GivenObjects
from trainer_app.api.targets import targets_in, targets_of_trained_run
from trainer_app.compat.patching import replaced
from trainer_app.config.schema import Config
from trainer_app.errors import Failed, Refused
from trainer_app.plan.topology import Topology
from trainer_app.protocol import pickling


def named_in_main(config: Config) -> list[Any]:
    """Returns the classes and functions of the script or notebook that the config names."""
    defined = vars(sys.modules["__main__"])
    paths = [*targets_in(config), *targets_of_trained_run(config)]
    names = [path.split(".")[1] for path in paths if path.startswith("__main__.")]
    return [defined[name] for name in names if name in defined]


@contextmanager
def supplied(config: Config, objects: GivenObjects, topology: Topology) -> Iterator[Path]:
    """Yields a temporary folder, from which the ranks that start meanwhile read the objects."""
    content = given.Given(
        objects.by_key,
        named_in_main(config),
        torch.get_default_dtype(),
        is_only_rank=topology.per_rank,
    )
    if objects.model is not None:
        content.layer_names = {name for name, _ in objects.model.named_modules()}
    with tempfile.TemporaryDirectory(prefix="trainer_app-") as folder:
        _write(content, Path(folder, given.OBJECTS_FILE))
        os.environ[given.FOLDER_VARIABLE] = folder
        yield Path(folder)


def _write(content: given.Given, path: Path) -> None:
    with ExitStack() as stack:
        datamodule = content.objects.get("data.module")
        if getattr(datamodule, "trainer", None):  # stock Lightning has left its Trainer there
            stack.enter_context(replaced(datamodule, "trainer", None))
        try:
            with open(path, "wb") as file:
                torch.save(content, file, pickle_module=pickling)
        except OSError as error:
            raise Failed(
                f"cannot write the given objects to {path.parent}: {error.strerror}.\n"
                "Free some space there, or set TMPDIR."
            ) from None
        except Exception as error:
            raise Refused(
                f"{_unpicklable(content)} cannot be sent to the ranks: {error}.\n"
                "Create that part in setup() or where it is first used, or train on one rank. "
                "A global variable that a method uses is sent too."
            ) from None


def _unpicklable(content: given.Given) -> str:
    """Returns the name of the first object that fails by itself."""
    with open(os.devnull, "wb") as nowhere:
        for key, value in content.objects.items():
            try:
                torch.save(value, nowhere, pickle_module=pickling)
            except Exception:
                return f"the given {key.partition('.')[0]}"
    return "a class that the config names in __main__"


def take_weights(folder: Path, model: Any) -> bool:
    """Loads the weights that a rank has handed back, and returns whether there were any."""
    file = folder / given.WEIGHTS_FILE
    if not file.exists():
        return False
    state_dict, new_layers = torch.load(file, "cpu", weights_only=False)  # our own rank wrote it
    for name, pickled in new_layers.items():
        parent, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(parent), attribute, pickle.loads(pickled))
    weights.load(model, state_dict, "the trained model")
    return True
