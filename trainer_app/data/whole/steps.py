"""Gives the user's own batches to the loop as steps of K batches.

Step n of an epoch takes the batches nK to (n+1)K, and the k-th of them runs on rank k mod W.
"""

from collections.abc import Iterator
from typing import Any

from pytorch_lightning.utilities.combined_loader import CombinedLoader

from trainer_app.data.source import empty
from trainer_app.data.steps import StepSource, limited
from trainer_app.data.whole.batch import LoaderGroup
from trainer_app.distributed.group import Group
from trainer_app.errors import Refused
from trainer_app.phrases import count
from trainer_app.plan.batch import ceil_div
from trainer_app.plan.whole_batches import WholeBatches


class WholeStepSource(StepSource):
    """What the two sources of whole batches have in common. Their `length` counts batches.

    `drop_last` leaves out an epoch's last step if it has fewer than K batches.
    """

    batch: WholeBatches
    unit = "batch"

    def __init__(
        self,
        loaders: LoaderGroup,
        batch: WholeBatches,
        seed: int,
        group: Group,
        limit: float | None,
        drop_last: bool,
    ) -> None:
        super().__init__(loaders.key, loaders.users_loader, batch, seed, group)
        self.loaders = loaders
        self._limit = limit
        self._drop_last = drop_last

    def samples_in(self, steps: int) -> int:
        """Returns 0, since only loading the batches would tell."""
        return 0

    def as_trainer_attribute(self) -> Any:
        """Returns several loaders in their list or dict, as Lightning does."""
        if self.loaders.is_single:
            return super().as_trainer_attribute()
        return self.loaders.iterables

    def as_method_result(self) -> Any:
        """Returns a list or a dict of loaders as it is, since its length is not one in batches."""
        if self.loaders.is_single or isinstance(self.users_loader, CombinedLoader):
            return super().as_method_result()
        return self.users_loader

    def __iter__(self) -> Iterator[Any]:
        """Iterates over the user's loader. The position of the training stays as it is."""
        return iter(self.users_loader)

    def _set_length(self, length: int) -> None:
        """Sets `length` and `steps_per_epoch`, and refuses an epoch without a step."""
        if self._drop_last:
            steps = length // self.batch.microbatches
        else:
            steps = ceil_div(length, self.batch.microbatches)
        if steps == 0:
            raise self._no_step(length)
        self.length = length
        self.steps_per_epoch = limited(steps, self._limit)

    def _no_step(self, length: int) -> Refused:
        if length == 0:
            return empty(self.key)
        return Refused(
            f"{self.key} has {count(length, 'batch')}, "
            f"and data.drop_last leaves no step of {self.batch.microbatches}.\n"
            "Lower data.microbatches_per_step, or do not drop the last step."
        )
