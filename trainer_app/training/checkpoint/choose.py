"""Chooses the store, and so the format that a run's checkpoints are written in."""

from trainer_app.runs.folder import RunFolder
from trainer_app.training.checkpoint.one_file import OneFileStore
from trainer_app.training.checkpoint.store import CheckpointStore
from trainer_app.training.session import Session


def store_for(session: Session, folder: RunFolder, may_save: bool) -> CheckpointStore:
    """Returns the store. Every rank calls it. Without `may_save`, only the user's code saves."""
    rank = session.rank
    if not rank.config.trainer.shards:
        return OneFileStore(rank, session.group.device, folder, session.project)
    # Only such a run imports torch.distributed.checkpoint.
    from trainer_app.training.checkpoint.sharded.store import ShardedStore

    return ShardedStore(rank, session.group, folder, session.project, may_save)
