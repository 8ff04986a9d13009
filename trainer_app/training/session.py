"""Sets a rank's process up for Lightning, and builds what every command needs in it."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from pytorch_lightning.utilities import disable_possible_user_warnings, rank_zero_only
from pytorch_lightning.utilities.model_helpers import is_overridden

from trainer_app.compat import torch as torch_compat
from trainer_app.compat.building import around_setup_hooks
from trainer_app.compat.hydra import accepted_by_omegaconf
from trainer_app.compat.lightning_names import one_lightning
from trainer_app.compat.patching import replaced
from trainer_app.compat.process_group import gathered_gradients_in_order
from trainer_app.config import secrets
from trainer_app.config.attribute_dict import AttributeDict
from trainer_app.distributed.group import Group
from trainer_app.protocol.heartbeat import Phase
from trainer_app.protocol.rank import Rank
from trainer_app.training import instantiate
from trainer_app.training.building.builder import Builder
from trainer_app.training.building.spill_file import SpillFile
from trainer_app.training.metrics.collector import MetricCollector
from trainer_app.training.project import Project, has_global_loss
from trainer_app.training.seeding import Seeder

torch_compat.import_compiler()  # here, so that the ranks share it when they are forked

# Lightning's guesses at mistakes, none of which applies to a Trainer that we set up.
_NEEDLESS_WARNINGS = (
    r".*isinstance\(treespec, LeafSpec\)",
    r"You passed in a `val_dataloader`",
    r"You have overridden .* but have passed in a `LightningDataModule`",
    r"Attribute .* is an instance of `nn.Module`",
    r"Be aware that when using `ckpt_path`, callbacks",
    r"GPU available but not used",
    r"Detected call of `lr_scheduler.step\(\)` before",
    r"The ``compute`` method of metric .* was called before",
)


@dataclass(frozen=True)
class Session:
    """What a command builds its parts from. The parts themselves get only what they need."""

    rank: Rank
    group: Group
    project: Project
    seeder: Seeder
    metrics: MetricCollector
    patches: ExitStack  # whatever is entered here is undone when the session ends
    builder: Builder | None = None  # which keeps the weights out of memory until they are sharded

    def replace_loader_method(self, split: str, method: Callable[[], Any]) -> None:
        """Makes the user's `train_dataloader`, or its like, return our loader.

        So a module that asks for `len(self.train_dataloader())` gets the steps in an epoch. A call
        with arguments asks for another loader than the run's, and goes to the user's own method.
        """
        owner = self.project.data_owner
        name = f"{split}_dataloader"
        users_method = getattr(owner, name)

        def loader_method(*args: Any, **kwargs: Any) -> Any:
            if args or kwargs:
                return users_method(*args, **kwargs)
            return method()

        self.patches.enter_context(replaced(owner, name, loader_method))


@contextmanager
def open_session(
    rank: Rank, builder: Builder | None = None, group: Group | None = None
) -> Iterator[Session]:
    """Joins the other ranks unless it is given their `group`, and instantiates the user's objects.

    A model that will be sharded gets a builder by itself. The session closes it.
    """
    config = rank.config
    rank_zero_only.rank = rank.place.rank  # type: ignore[attr-defined]
    with ExitStack() as patches:
        patches.enter_context(one_lightning())
        patches.enter_context(_lightning_quietened())
        patches.enter_context(accepted_by_omegaconf(AttributeDict))
        patches.enter_context(gathered_gradients_in_order())
        group = group or Group(rank.place, rank.heartbeat)
        rank.mark(Phase.STARTING, slow=True)

        def allow_more_time() -> None:
            rank.mark(Phase(rank.heartbeat.phase), slow=True)

        patches.enter_context(torch_compat.calling_on_compile(allow_more_time))
        if config.trainer.tf32:
            group.device.allow_tf32()

        instantiate.import_modules(config)  # which may set variables
        _warn_of_unset_secrets(rank)
        seeder = Seeder(config.seed, group.device)
        if builder is None and _will_be_sharded(rank):
            builder = Builder(SpillFile.of_node(group, rank.place.node))
        if builder:
            patches.callback(builder.close)
            patches.enter_context(around_setup_hooks(builder.watching, builder.paused))
        project = Project.build(config, seeder, builder)
        seeder.seed_with(config.seed)
        for owner in project.datamodule, project.module:
            if owner is not None and is_overridden("prepare_data", owner):
                isolated = _isolated(owner.prepare_data, rank, seeder)
                patches.enter_context(replaced(owner, "prepare_data", isolated))
        if has_global_loss(project.module):  # Lightning refuses a module without a training_step.
            patches.enter_context(replaced(project.module, "training_step", _no_training_step))
        metrics = MetricCollector(group, project.module)
        yield Session(rank, group, project, seeder, metrics, patches, builder)


def _will_be_sharded(rank: Rank) -> bool:
    trainer = rank.config.trainer
    if trainer.shard_within == "node":
        return trainer.shards and rank.place.devices > 1
    return trainer.shards and rank.place.world_size > 1


def _warn_of_unset_secrets(rank: Rank) -> None:
    """Warns where a run's saved config has a mask that nothing here can fill in."""
    sections = [rank.config.raw.get(name) for name in ("model", "data", "callbacks", "logger")]
    unset = sorted(set(secrets.masked_names(sections)) - os.environ.keys())
    if unset and rank.place.rank == 0:
        rank.warn(
            f"the run's config reads {', '.join(unset)} from the environment, which lacks it, so "
            "your code gets the text ${oc.env:NAME} in its place.\nExport it, if the value matters."
        )


def _no_training_step(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError("this module has encode_step and loss_step in its place")


def _isolated(
    users_prepare_data: Callable[[], None], rank: Rank, seeder: Seeder
) -> Callable[[], None]:
    """Returns a `prepare_data` that has no time limit, and leaves the random generators alone.

    It may download for hours. And it runs on one rank per node, whose draws must stay the others'.
    """

    def prepare_data() -> None:
        rank.heartbeat.mark(Phase.STARTING, None)
        with seeder.preserved():
            users_prepare_data()
        rank.mark(Phase.STARTING, slow=True)

    return prepare_data


@contextmanager
def _lightning_quietened() -> Iterator[None]:
    """Hides Lightning's banners and tips."""
    with warnings.catch_warnings(), ExitStack() as levels:
        for name in "pytorch_lightning", "lightning_fabric":
            logger = logging.getLogger(name)
            levels.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        disable_possible_user_warnings()
        for message in _NEEDLESS_WARNINGS:
            warnings.filterwarnings("ignore", message)
        yield
