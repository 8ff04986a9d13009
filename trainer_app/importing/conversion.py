"""Turns a source into an experiment."""

from dataclasses import dataclass
from pathlib import Path

from trainer_app.importing import interpolations, parts
from trainer_app.importing.experiment import Experiment
from trainer_app.importing.notes import Notes
from trainer_app.importing.settings import batch, callbacks, layout, loggers, nodes, others, trainer
from trainer_app.importing.sources import hydra_project, hydra_script, lightning_cli
from trainer_app.importing.sources.providers import Providers
from trainer_app.importing.sources.python_files import ProjectFiles, PythonFile
from trainer_app.importing.sources.source import Source
from trainer_app.importing.tree import children, dotted

_DECIDING_THE_RUN = (
    "max_epochs",
    "max_steps",
    "accumulate_grad_batches",
    "devices",
    "num_nodes",
    "precision",
    "gradient_clip_val",
)


@dataclass(frozen=True)
class Request:
    """What the command line asks for."""

    path: Path
    is_hydra: bool
    overrides: list[str]
    imports: list[str]
    script: PythonFile | None


def convert(
    request: Request, files: ProjectFiles, notes: Notes
) -> tuple[Experiment, list[tuple[str, str]]]:
    """Returns the experiment, and labelled lines that say what was found."""
    providers = Providers(files, request.imports)
    read = hydra_project.read if request.is_hydra else lightning_cli.read
    source = read(request.path, request.overrides, files, request.script, notes)
    providers.provide(source.tree.root, source.script)
    if source.is_hydra:
        found = hydra_script.find_parts(source, files, notes)
    else:
        found = parts.find(source, notes)

    experiment = Experiment(source.tree, notes)
    source_layout = layout.read(experiment, found.trainer)
    nodes.add_model_and_data(experiment, source, found)
    batch_line = batch.add(experiment, found, source_layout)
    trainer.add(experiment, found, source_layout)
    callbacks.add(experiment, found.callbacks)
    loggers.add(experiment, found)
    others.add(experiment, source, found)

    interpolations.relocate(experiment, providers)
    nodes.drop_library_defaults(experiment.tree)
    if source.is_hydra:
        _keep_hydras_conversion(experiment)
    if modules := providers.modules_for(experiment.tree.root):
        experiment.set(("imports",), modules)
    _report_the_rest(experiment, source)
    return experiment, [*_found_lines(source, found), ("batch", batch_line)]


def _keep_hydras_conversion(experiment: Experiment) -> None:
    keys = [("model",), ("data", "module")]
    for section in ("callbacks", "logger"):
        keys += [(section, name) for name, _ in children(experiment.tree.get((section,)))]
    for key in keys:
        nodes.keep_hydras_conversion(experiment, key)


def _report_the_rest(experiment: Experiment, source: Source) -> None:
    for key in experiment.unaccounted():
        experiment.leave_out(key, "no module, callback or logger is given it")
        if key[-1] in _DECIDING_THE_RUN and not source.script:
            experiment.notes.warn(
                f"{dotted(key)} is left out, since no script was found to pass it to the Trainer."
                "\nIf one does, import again with script=PATH."
            )
    if source.script:
        reason = "the experiment builds the objects and calls fit, and does nothing else of it"
        experiment.notes.leave_out(str(source.script), reason)


def _found_lines(source: Source, found: parts.Parts) -> list[tuple[str, str]]:
    kind = "a Hydra project" if source.is_hydra else "a LightningCLI file"
    lines = [("source", f"{source.path} · {kind}")]
    for label, key in (("model", found.module), ("data", found.data)):
        if key:
            lines.append((label, f"{source.tree.get(key)['_target_']} · from {dotted(key)}"))
    return lines
