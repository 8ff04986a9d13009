"""Reads a checkpoint, makes it what stock Lightning would have saved, and has it written."""

from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import safetensors

from trainer_app.config.compare import differences
from trainer_app.errors import Failed
from trainer_app.protocol.heartbeat import Phase
from trainer_app.protocol.messages import ExportResult, ExportTask
from trainer_app.protocol.outcome import Outcome
from trainer_app.protocol.rank import Rank
from trainer_app.runs import exports
from trainer_app.training.checkpoint import hyperparameters, state
from trainer_app.training.checkpoint.read import read_checkpoint
from trainer_app.training.export import files, hugging_face, weights
from trainer_app.training.project import Project
from trainer_app.training.session import Session, open_session


def main(rank: Rank, task: ExportTask) -> Outcome:
    """Builds the model without its data, and writes the files."""
    with open_session(rank) as session:
        checkpoint, completion = _stock_checkpoint(session, task.checkpoint)
        _warn_of_hyperparameters(rank, completion)
        rank.heartbeat.mark(Phase.SAVING, None)
        folder = Path(task.folder)
        try:
            written = _write_checkpoint_and_weights(rank, checkpoint, folder)
            written |= _write_pretrained(rank, session.project, checkpoint, folder)
        except (OSError, RuntimeError, safetensors.SafetensorError) as error:
            raise Failed(
                f"cannot write the export: {error}.\n"
                "If the disk is full, free some space or give ckpt_path another run_dir."
            ) from None
    return Outcome("finished", result=ExportResult(checkpoint.get("global_step", 0), written))


def _stock_checkpoint(
    session: Session, path: str
) -> tuple[dict[str, Any], hyperparameters.Completion]:
    """Returns the checkpoint with every hyperparameter, and without our own entries."""
    trust = session.rank.config.trust_checkpoint
    module = session.project.module
    checkpoint = read_checkpoint(path, trust, session.group, for_training=False)
    saved_model = checkpoint.pop(state.KEY, {}).get("model")

    _configure_model(session.rank, module)
    checkpoint["state_dict"] = weights.named_as_in(module, checkpoint["state_dict"])
    if saved_model != session.rank.config.raw["model"]:
        weights.check_related(module, checkpoint["state_dict"])
        _warn_of_changes(session.rank, saved_model)
    # A submodule may be a hyperparameter too, or a Hugging Face model.
    weights.share_with(module, checkpoint["state_dict"])
    return checkpoint, hyperparameters.complete(checkpoint, session.project, trust)


def _configure_model(rank: Rank, module: pl.LightningModule) -> None:
    """Calls the hook as `load_from_checkpoint` does. The files are written even if it fails."""
    try:
        module.configure_model()
    except Exception as error:
        rank.warn(
            f"configure_model() fails without a Trainer or without setup(): {error!r}.\n"
            "So it will in load_from_checkpoint. Build the model yourself, and load the state dict."
        )


def _warn_of_changes(rank: Rank, saved_model: dict[str, Any] | None) -> None:
    """Names the keys in which the model's config is not the one that was trained."""
    if saved_model is None:
        return
    given = {"model": rank.config.raw["model"]}
    if changed := differences({"model": saved_model}, given, matters=lambda key: True):
        rank.warn(
            f"the checkpoint was trained with other values for {', '.join(changed)}.\n"
            "The export has the checkpoint's plain hyperparameters, but builds any Python objects "
            "among them, and a Hugging Face model, from the values given now."
        )


def _warn_of_hyperparameters(rank: Rank, completion: hyperparameters.Completion) -> None:
    if completion.untracked:
        names = ", ".join(completion.untracked)
        rank.warn(
            f"these hyperparameters are as the config builds them: {names}.\n"
            "The checkpoint does not say whether they changed during the run."
        )
    if completion.lacking:
        rank.warn(
            f"the export lacks the values of {', '.join(completion.lacking)}: each holds a secret, "
            "cannot be pickled, or has layers that a hook added.\n"
            "Pass them to load_from_checkpoint."
        )


def _write_checkpoint_and_weights(
    rank: Rank, checkpoint: dict[str, Any], folder: Path
) -> dict[str, str]:
    """Returns what each of the two files is for."""
    use = "for load_from_checkpoint"
    if files.write_checkpoint(checkpoint, folder / exports.CHECKPOINT):
        use += ", with weights_only=False"
    if left_out := files.write_weights(checkpoint["state_dict"], folder / exports.WEIGHTS):
        rank.warn(
            f"{exports.WEIGHTS} holds only dense tensors of the usual types, so it lacks "
            f"{', '.join(left_out)}.\n{exports.CHECKPOINT} has the whole state dict."
        )
    return {exports.CHECKPOINT: use, exports.WEIGHTS: "the state dict"}


def _write_pretrained(
    rank: Rank, project: Project, checkpoint: dict[str, Any], folder: Path
) -> dict[str, str]:
    """Writes a folder for each Hugging Face model, and returns what each is for."""
    state_dict = checkpoint["state_dict"]
    models = hugging_face.find_models(project.module)
    tokenizers = hugging_face.find_tokenizers(project)
    if not models and hugging_face.is_in_use() and weights.has_more(state_dict, project.module):
        rank.warn(
            "a Hugging Face model that setup() builds gets no folder for from_pretrained.\n"
            "Build it in __init__ or in configure_model."
        )

    written = {}
    for name, model in models.items():
        if reason := weights.why_not_loaded(project.module, name, state_dict):
            rank.warn(
                f"{name or 'the model'} gets no folder for from_pretrained: {reason}.\n"
                "Load model.ckpt, and call save_pretrained yourself."
            )
            continue
        path = Path(exports.PRETRAINED)
        if len(models) > 1:
            path /= name
        hugging_face.write(model, tokenizers, folder / path)
        written[str(path)] = "for from_pretrained"
        if not tokenizers:
            written[str(path)] += ", without a tokenizer: the module and the data module have none"
    return written
