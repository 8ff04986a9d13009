"""Runs an import from start to end."""

import os
import re
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path

from trainer_app.compat.lightning_names import one_lightning
from trainer_app.config import compose, resolving, secrets, verbatim
from trainer_app.config.schema import Config
from trainer_app.errors import Refused
from trainer_app.importing import arguments as command_line
from trainer_app.importing import output
from trainer_app.importing.notes import Notes
from trainer_app.importing.sources import hydra_project, reading
from trainer_app.importing.sources.python_files import ProjectFiles
from trainer_app.protocol.console import Console

_FOLDER = Path("conf")


def run(config: Config, arguments: list[str], console: Console) -> None:
    """Writes the experiment, and prints what was done and the command that trains."""
    if not config.source:
        raise Refused(f"command=import needs source=PATH.\n{reading.EXPECTED}")
    path = Path(config.source).expanduser()
    reading.check_is_a_config_file(path)
    overrides = command_line.for_project(arguments)
    content = reading.read_yaml(path)
    files = ProjectFiles(path)
    typed_script = command_line.script(arguments)
    script = files.named_script(typed_script) if typed_script else None
    trains = script or hydra_project.find_script(path, files)
    has_hydra_script = trains is not None and "hydra" in trains.text
    is_hydra = reading.is_hydras(path, content, overrides, has_hydra_script)
    name = config.name if command_line.has_name(arguments) else path.stem
    _check_name(name)
    destination = _FOLDER / "experiment" / f"{name}.yaml"
    output.check_is_free(destination)

    from trainer_app.importing import conversion  # late, since it imports Lightning

    notes = Notes()
    request = conversion.Request(path, is_hydra, overrides, config.imports, script)
    # What the project's modules print on import is no part of the report.
    with one_lightning(), redirect_stdout(sys.stderr):
        experiment, summary = conversion.convert(request, files, notes)

    experiment.set(("name",), name)
    experiment.set(("source",), resolving.escape(_as_recorded(path)))
    output.take_out_secrets(experiment)
    command = _train_command(name, files)
    output.write(destination, output.as_text(experiment, command))
    _report(console, [*summary, ("wrote", str(destination))], notes, command)


def _check_name(name: str) -> None:
    is_a_value = name.lower() in ("null", "true", "false") or verbatim.read_number(name) is not None
    if is_a_value or not re.fullmatch(r"\w[\w.-]*", name, re.ASCII) or name.endswith(".yaml"):
        raise Refused(
            f"name={name} cannot be the name of an experiment.\n"
            "Give name=NAME, with letters, digits, _ and -."
        )
    if (compose.CONF / "experiment" / f"{name}.yaml").exists():
        raise Refused(f"experiment={name} is built in, and would hide yours.\nChoose another name.")


def _as_recorded(path: Path) -> str:
    """Returns the source's path from here, so that the file says nothing of this machine."""
    return os.path.relpath(path)


def _train_command(name: str, files: ProjectFiles) -> str:
    command = f"python -m trainer_app --config-dir {_FOLDER} experiment={name}"
    folders = files.folders_to_add_to_path()
    if not folders:
        return command
    search_path = shlex.quote(os.pathsep.join(folders))
    if os.environ.get("PYTHONPATH"):
        search_path += f'{os.pathsep}"$PYTHONPATH"'
    return f"PYTHONPATH={search_path} {command}"


def _report(console: Console, summary: list[tuple[str, str]], notes: Notes, command: str) -> None:
    *found, wrote = summary
    rows = [*found, *(("changed", text) for text in notes.changes)]
    rows += [("left out", f"{', '.join(keys)}: {why}") for why, keys in notes.left_out.items()]
    for label, text in [*rows, wrote]:
        console.line(secrets.mask(f"{label:<9}{text}"))
    for warning in notes.warnings:
        console.warn(warning)
    console.line(f"{'train':<9}{command}")
