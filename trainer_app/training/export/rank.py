"""Reads a checkpoint, makes it what stock Lightning would have saved, and has it written."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import safetensors

from trainer_app.compat.torch_save import storages_by_record
from trainer_app.config.added_keys import is_same_model
from trainer_app.config.compare import differences
from trainer_app.distributed.group import Group
from trainer_app.errors import Failed
from trainer_app.protocol.heartbeat import Phase
from trainer_app.protocol.messages import ExportResult, ExportTask
from trainer_app.protocol.outcome import Outcome
from trainer_app.protocol.rank import Rank
from trainer_app.runs import exports, manifest
from trainer_app.training.building.builder import Builder
from trainer_app.training.building.spill_file import SpillFile
from trainer_app.training.checkpoint import hyperparameters, pieces, plain, snapshot, state
from trainer_app.training.checkpoint.mapped import MappedFile
from trainer_app.training.checkpoint.read import read_checkpoint
from trainer_app.training.export import checkpoint_file, hugging_face, weights, weights_file
from trainer_app.training.project import Project
from trainer_app.training.session import Session, open_session


def main(rank: Rank, task: ExportTask) -> Outcome:
    """Builds the model without its data, and writes the files."""
    with ExitStack() as stack:
        session, is_blank = _open(rank, Path(task.checkpoint), stack)
        project = session.project
        folder = Path(task.folder)
        _configure_model(session)
        saved = _read(session, task.checkpoint)
        with _writing(rank):
            saved = _write_weights(rank, saved, folder)

        checkpoint, completion = _completed(rank, saved, project)
        if is_blank and _needs_initial_weights(checkpoint, project):
            project = _build_with_weights(session)
            checkpoint, completion = _completed(rank, saved, project)
        _warn_of_hyperparameters(rank, completion)
        with _writing(rank):
            written = _write_checkpoint(checkpoint, folder)
            written[exports.WEIGHTS] = "the state dict"
            written |= _write_pretrained(rank, project, checkpoint, folder)
    return Outcome("finished", result=ExportResult(checkpoint.get("global_step", 0), written))


def _open(rank: Rank, checkpoint: Path, stack: ExitStack) -> tuple[Session, bool]:
    """Returns the session, and whether its model was built with its large weights left blank.

    A sharded run's model may have a weight that is too large to compute.
    """
    if not manifest.is_sharded(checkpoint):
        return stack.enter_context(open_session(rank)), False
    group = Group(rank.place, rank.heartbeat)
    with suppress(Exception):  # The constructor may need true values, as for an inverse.
        skipping = Builder(SpillFile.private(), computes_weights=False)
        return stack.enter_context(open_session(rank, skipping, group)), True
    return stack.enter_context(open_session(rank, Builder(SpillFile.private()), group)), False


@contextmanager
def _writing(rank: Rank) -> Iterator[None]:
    rank.heartbeat.mark(Phase.SAVING, None)
    try:
        yield
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        raise Failed(
            f"cannot write the export: {error}.\n"
            "If the disk is full, free some space or give ckpt_path another run_dir."
        ) from None


def _read(session: Session, path: str) -> dict[str, Any]:
    """Returns the checkpoint without our own entry. Its large tensors are still in its files."""
    config = session.rank.config
    module = session.project.module
    file = MappedFile()
    checkpoint = read_checkpoint(
        path, config.trust_checkpoint, session.group, for_training=False, mapped=file
    )
    saved_model = checkpoint.pop(state.KEY, {}).get("model")
    for key in checkpoint:
        if str(key).endswith(("hyper_parameters", hyperparameters.KEY)):
            checkpoint[key] = file.deepcopy(checkpoint[key])

    checkpoint["state_dict"] = weights.named_as_in(module, checkpoint["state_dict"])
    if not is_same_model(saved_model, config.raw["model"]):
        weights.check_related(module, checkpoint["state_dict"])
        _warn_of_changes(session.rank, saved_model)
    return checkpoint


def _completed(
    rank: Rank, saved: dict[str, Any], project: Project
) -> tuple[dict[str, Any], hyperparameters.Completion]:
    """Gives the module the saved weights, and returns the checkpoint with every hyperparameter."""
    checkpoint = dict(saved)
    # A submodule may be a hyperparameter too, or a Hugging Face model.
    weights.share_with(project.module, checkpoint["state_dict"])
    return checkpoint, hyperparameters.complete(checkpoint, project, rank.config.trust_checkpoint)


def _needs_initial_weights(checkpoint: dict[str, Any], project: Project) -> bool:
    """Returns whether anything is to be written that the checkpoint's weights have not replaced.

    That is a frozen part of a Hugging Face model which a save hook has dropped, or a tensor of a
    hyperparameter that is an object. Even a small one may be wrong after a blank build, which
    draws other random numbers.
    """
    for name, model in hugging_face.find_models(project.module).items():
        own = model.state_dict(prefix=f"{name}." if name else "")
        if own.keys() - checkpoint["state_dict"].keys():
            return True
    objects = [
        value
        for key, entry in checkpoint.items()
        if str(key).endswith("hyper_parameters")
        for value in entry.values()
        if not plain.is_plain(value)
    ]
    saved = filter(pieces.is_ordinary, checkpoint["state_dict"].values())
    addresses = {tensor.untyped_storage().data_ptr() for tensor in saved}
    return any(each.data_ptr() not in addresses for each in storages_by_record(objects).values())


def _build_with_weights(session: Session) -> Project:
    """Builds the project again, with its true initial weights in a temporary file."""
    builder = Builder(SpillFile.private())
    session.patches.callback(builder.close)
    project = Project.build(session.rank.config, session.seeder, builder)
    session.seeder.seed_with(session.rank.config.seed)
    with builder.watching(), suppress(Exception):  # The first build has warned of that.
        project.module.configure_model()
    return project


def _configure_model(session: Session) -> None:
    """Calls the hook as `load_from_checkpoint` does. The files are written even if it fails."""
    try:
        with session.builder.watching() if session.builder else nullcontext():
            session.project.module.configure_model()
    except Exception as error:
        session.rank.warn(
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


def _write_weights(rank: Rank, checkpoint: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Writes the state dict. Returns the checkpoint with weights that a module can take."""
    state_dict = checkpoint["state_dict"]
    path = folder / exports.WEIGHTS
    offsets = weights_file.write(state_dict, path)
    if left_out := [name for name in state_dict if name not in offsets]:
        rank.warn(
            f"{exports.WEIGHTS} holds only dense tensors of the usual types, so it lacks "
            f"{', '.join(left_out)}.\n{exports.CHECKPOINT} has the whole state dict."
        )
    views = weights_file.mapped_back(state_dict, path, offsets)
    if not views:
        return checkpoint
    return dict(snapshot.map_tensors(checkpoint, lambda tensor: views.get(id(tensor), tensor)))


def _write_checkpoint(checkpoint: dict[str, Any], folder: Path) -> dict[str, str]:
    """Returns what the file is for."""
    use = "for load_from_checkpoint"
    if checkpoint_file.write(checkpoint, folder / exports.CHECKPOINT):
        use += ", with weights_only=False"
    return {exports.CHECKPOINT: use}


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

    written: dict[str, str] = {}
    for name, model in models.items():
        if reason := weights.why_not_loaded(project.module, name, state_dict):
            rank.warn(
                f"{name or 'the model'} gets no folder for from_pretrained: {reason}.\n"
                "Load model.ckpt, and call save_pretrained yourself."
            )
            continue
        subfolder = name if len(models) > 1 else ""
        written |= _write_folders(rank, model, tokenizers, folder, subfolder)
    return written


def _write_folders(
    rank: Rank, model: Any, tokenizers: list[Any], folder: Path, subfolder: str
) -> dict[str, str]:
    """Writes one model, or an adapter and then its base with the adapter merged into it."""
    use = "for from_pretrained"
    if not tokenizers:
        use += ", without a tokenizer: the module and the data module have none"

    written = {}
    if hugging_face.has_adapter(model):
        path = Path(exports.ADAPTER, subfolder)
        hugging_face.write(model, tokenizers, folder / path)
        written[str(path)] = f"the adapter, {use}"
        use = f"the merged model, {use}"
        model = hugging_face.merged(model)
    if model is None:
        rank.warn("PEFT cannot merge this kind of adapter into its base, so it is written alone.")
        return written
    path = Path(exports.PRETRAINED, subfolder)
    hugging_face.write(model, tokenizers, folder / path)
    return written | {str(path): use}
