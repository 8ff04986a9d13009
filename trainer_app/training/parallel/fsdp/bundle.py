"""Parameters that travel between the ranks together, in one flat tensor.

That tensor has a row for each rank. A row holds that rank's shard of each parameter in turn, padded
with zeros to the size of the largest shard. It is the layout that FSDP2 uses.
"""

from collections.abc import Mapping, Sequence

import torch
from torch.distributed.tensor import DTensor

from trainer_app.compat.fsdp import shard_of


class Bundle:
    """The layout of some sharded parameters, all of one dtype."""

    def __init__(self, parameters: Sequence[DTensor], gathered_dtype: torch.dtype | None) -> None:
        self.parameters = parameters
        self.ranks = parameters[0].device_mesh.size()
        self.dtype = parameters[0].dtype
        self.gathered_dtype = gathered_dtype or self.dtype
        self.device = shard_of(parameters[0]).device
        self.widths = [self._padded_shard_size(parameter.shape) for parameter in parameters]
        self.nbytes = self.ranks * sum(self.widths) * self.dtype.itemsize

    def _padded_shard_size(self, shape: torch.Size) -> int:
        return -(-shape[0] // self.ranks) * shape[1:].numel()

    def own_row(self) -> torch.Tensor:
        """Returns this rank's row of the weights."""
        row = torch.zeros(sum(self.widths), dtype=self.gathered_dtype, device=self.device)
        for parameter, columns in zip(self.parameters, row.split(self.widths), strict=True):
            shard = shard_of(parameter).detach()
            columns[: shard.numel()] = shard.flatten()
        return row

    def rows_of(self, columns_by_index: Mapping[int, torch.Tensor]) -> torch.Tensor:
        """Returns all rows, with those parameters' columns filled in, and zeros for the rest."""
        rows = torch.zeros(self.ranks, sum(self.widths), dtype=self.dtype, device=self.device)
        all_columns = rows.split(self.widths, dim=1)
        for index, columns in columns_by_index.items():
            all_columns[index].copy_(columns)
        return rows

    def columns_of(self, index: int, whole: torch.Tensor) -> torch.Tensor:
        """Lays out a whole tensor that has the shape of that parameter."""
        padding = self.ranks * self.widths[index] - whole.numel()
        return torch.nn.functional.pad(whole.flatten(), (0, padding)).view(self.ranks, -1)
