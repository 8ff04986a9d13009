"""Reads a checkpoint, makes it what stock Lightning would have saved, and has it written."""

from pathlib import Path
from typing import Any

import safetensors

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
    checkpoint.pop(state.KEY, None)

    module.configure_model()
    checkpoint["state_dict"] = weights.named_as_in(module, checkpoint["state_dict"])
    # A submodule may be a hyperparameter too, or a Hugging Face model.
    weights.share_with(module, checkpoint["state_dict"])
    return checkpoint, hyperparameters.complete(checkpoint, session.project, trust)


def _warn_of_hyperparameters(rank: Rank, completion: hyperparameters.Completion) -> None:
    if completion.untracked:
        names = ", ".join(completion.untracked)
        rank.warn(
            f"these hyperparameters are as the config builds them: {names}.\n"
            "The checkpoint does not say whether they changed during the run."
        )
    if completion.lacking:
        rank.warn(
            "these hyperparameters hold a secret or cannot be pickled, so the export lacks their "
            f"values: {', '.join(completion.lacking)}.\nPass them to load_from_checkpoint."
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
