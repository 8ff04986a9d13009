"""The collectives that move weights and gradients between devices."""

from collections.abc import Iterator

import torch
import torch.distributed as dist

from trainer_app.training.parallel.fsdp.scratch import Scratch

_BUCKET_BYTES = 32 * 2**20
# Torch 2.13 has renamed these two, and warns of their old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def gather(rows: torch.Tensor, own_row: torch.Tensor, group: dist.ProcessGroup) -> None:
    """Fills the flat tensor `rows` with every rank's row."""
    if not rows.is_cpu:
        _all_gather(rows, own_row, group)
        return
    # Gloo's all-gather would go through a second tensor of that size.
    by_rank = rows.view(group.size(), -1)
    if by_rank[group.rank()].data_ptr() != own_row.data_ptr():
        by_rank[group.rank()] = own_row
    sources = dist.get_process_group_ranks(group)
    transfers = [
        dist.broadcast(row, source, group, async_op=True)
        for row, source in zip(by_rank, sources, strict=True)
    ]
    for transfer in transfers:
        transfer.wait()


def scatter_mean(
    own_row: torch.Tensor, rows: torch.Tensor, group: dist.ProcessGroup, scratch: Scratch
) -> None:
    """Fills `own_row` with the mean of all ranks' rows for this rank. It overwrites `rows`."""
    rows = rows.view(-1).div_(group.size())  # first, since a sum may overflow float16
    if not rows.is_cpu:
        _reduce_scatter(own_row, rows, group=group)
        return
    # Gloo's reduce-scatter would all-reduce every row, which is twice the traffic.
    received = scratch.empty(len(rows), rows.dtype, rows.device)
    dist.all_to_all_single(received, rows, group=group)
    torch.sum(received.view(group.size(), -1), dim=0, out=own_row)


def average(tensors: list[torch.Tensor], group: dist.ProcessGroup) -> None:
    """Overwrites each tensor with its mean over the ranks."""
    for bucket in _buckets(tensors):
        flat = torch.cat([tensor.flatten() for tensor in bucket]).div_(group.size())
        dist.all_reduce(flat, group=group)
        means = flat.split([tensor.numel() for tensor in bucket])
        for tensor, mean in zip(bucket, means, strict=True):
            tensor.copy_(mean.view(tensor.shape))


def _buckets(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        bucket: list[torch.Tensor] = []
        size = 0
        for tensor in tensors:
            if tensor.dtype != dtype:
                continue
            if bucket and size + tensor.nbytes > _BUCKET_BYTES:
                yield bucket
                bucket = []
                size = 0
            bucket.append(tensor)
            size += tensor.nbytes
        yield bucket
