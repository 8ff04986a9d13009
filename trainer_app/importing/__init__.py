"""`command=import`: writes an experiment file from a LightningCLI file or a Hydra project.

`sources` reads either kind into one form, a tree of `_target_` nodes. `parts` finds the module and
the rest in that tree, `settings` maps them to our keys, and `output` writes the file.
The project's modules are imported, for their classes' bases and signatures. Nothing is built.
"""

from trainer_app.config.schema import Config
from trainer_app.importing.arguments import for_hydra
from trainer_app.protocol.console import Console

__all__ = ["for_hydra", "run"]


def run(config: Config, arguments: list[str], console: Console) -> None:
    """Imports `config.source`, with the project's overrides among `arguments`."""
    from trainer_app.importing import command  # late, since every command line imports this file

    command.run(config, arguments, console)
