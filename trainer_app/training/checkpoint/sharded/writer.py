"""Writes the ranks' chunks with torch.distributed.checkpoint, through its extension points.

Torch checks that the chunks cover each tensor exactly once, runs the ranks' writes, and tells all
ranks of any rank's error. Its own safetensors writer would hold two more copies of a rank's shard.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from trainer_app.runs.manifest import FileRecord
from trainer_app.training.checkpoint.sharded.shard_file import Chunk

WriteShard = Callable[[dict[str, Chunk]], FileRecord]
Finish = Callable[[dict[int, FileRecord]], None]


def write(
    chunks: dict[str, Chunk],
    prepare: Callable[[], None],
    write_shard: WriteShard,
    finish: Finish,
    group: dist.ProcessGroup | None,
) -> dict[int, BaseException]:
    """Calls `prepare` on every rank, `write_shard` on each with chunks, and `finish` on rank 0.

    Each of these stages begins once the one before has succeeded on all ranks.

    Returns:
        The errors by rank, the same on all ranks.
    """
    if group is None:
        warnings.filterwarnings("ignore", "torch.distributed is .* single process")
    try:
        dcp.save(
            {},
            storage_writer=_Writer(chunks, prepare, write_shard, finish),
            planner=_Planner(chunks),
            process_group=group,
            no_dist=group is None,
        )
    except dcp.CheckpointException as error:
        return {rank: cause for rank, (cause, _) in error.failures.items()}
    return {}


class _Planner(dcp.DefaultSavePlanner):
    """Plans for chunks that are already cut, since a DTensor cannot hold a copy on the host."""

    def __init__(self, chunks: dict[str, Chunk]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._chunks = chunks

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for name, chunk in self._chunks.items():
            offsets = torch.Size(chunk.offsets)
            data = TensorWriteData(
                chunk=dcp.ChunkStorageMetadata(offsets, chunk.values.shape),
                properties=dcp.metadata.TensorProperties(chunk.values.dtype),
                size=chunk.whole_shape,
            )
            index = MetadataIndex(name, offsets)
            items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        self.plan = dcp.SavePlan(items)
        return self.plan


class _Writer(dcp.StorageWriter):
    def __init__(
        self,
        chunks: dict[str, Chunk],
        prepare: Callable[[], None],
        write_shard: WriteShard,
        finish: Finish,
    ) -> None:
        self._chunks = chunks
        self._prepare = prepare
        self._write_shard = write_shard
        self._finish = finish

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        results = []
        if plan.items:
            names = [item.index.fqn for item in plan.items]
            record = self._write_shard({name: self._chunks[name] for name in names})
            results.append(WriteResult(MetadataIndex(record.name), record.size, record))
        written: Future[list[WriteResult]] = Future()
        written.set_result(results)
        return written

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        self._finish({rank: own[0].storage_data for rank, own in enumerate(results) if own})
        # Torch would now send every rank the places of all ranks' chunks, which none needs.
        metadata.state_dict_metadata.clear()

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return plans

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._prepare()

    def reset(self, checkpoint_id: Any = None) -> None:
        """Does nothing, since a writer serves one save."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False
