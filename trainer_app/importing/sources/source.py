"""The one form into which both kinds of source are read."""

from dataclasses import dataclass, field
from pathlib import Path

from trainer_app.importing.sources.python_files import PythonFile
from trainer_app.importing.tree import Key, Tree


@dataclass
class Source:
    """A project's config, with every object in it as a `_target_` node.

    Attributes:
        script: The file that trains with this config, if one was found.
        optimizer: The keys of an optimizer and a scheduler that the module does not make itself.
    """

    path: Path
    is_hydra: bool
    tree: Tree
    script: PythonFile | None
    optimizer: dict[str, Key] = field(default_factory=dict)
