"""Has the ranks agree on each gather and each reduce-scatter before it runs.

FSDP2 takes for granted that all ranks call the same units in the same order. If they do not, it
hangs, or it mixes up two units of one size without an error. That happens with experts, with
dropped layers, with a skipped microbatch, and when a rank has fewer batches to evaluate.

So each rank first says over the host what it needs next, and the most urgent request is served. A
rank that needs something else takes part all the same: in a gather with its shard, and in a
reduce-scatter with zeros. Then they ask again. Where all need the same, that is one short message.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum

import torch
import torch.distributed as dist

from trainer_app.distributed.group import Group
from trainer_app.errors import Failed
from trainer_app.training.parallel.fsdp import collectives
from trainer_app.training.parallel.fsdp.bundle import Bundle
from trainer_app.training.parallel.fsdp.scratch import Scratch

_MOST_BUNDLES = 2**32
_TAG = "the exchange of shards"

FindBundle = Callable[[], Bundle | None]
KeepGradient = Callable[[Bundle, int, torch.Tensor], None]


class Need(IntEnum):
    """What a rank needs, the most urgent first.

    Gathers go first, so that which gradients are summed together never depends on them.
    """

    GATHER_FOR_FORWARD = 0
    GATHER_FOR_BACKWARD = 1
    REDUCE = 2
    ALL_RANKS = 3  # for a collective of torch's own
    NOTHING = 4


class Exchange:
    """Gathers and reduces bundles, which the ranks know by their numbers.

    `keep_gradient` gets this rank's shard of each mean gradient that its caller has not asked for.
    """

    def __init__(self, group: Group, ranks: dist.ProcessGroup, keep_gradient: KeepGradient) -> None:
        self._group = group
        self._ranks = ranks
        self._keep_gradient = keep_gradient
        self._bundles: list[FindBundle] = []
        self._first_derived = _MOST_BUNDLES
        self.scratch = Scratch()
        self.is_alone = False  # a trial of the memory, in which nothing is sent

    def add(self, find_bundle: FindBundle, is_derived: bool = False) -> int:
        """Returns the number for a bundle. Units come first, in the order in which they run."""
        number = len(self._bundles)
        self._bundles.append(find_bundle)
        if is_derived:
            self._first_derived = min(self._first_derived, number)
        return number

    def gather(
        self, number: int, rows: torch.Tensor, own_row: torch.Tensor, in_backward: bool
    ) -> None:
        """Fills `rows` with all ranks' shards of that bundle."""
        if self.is_alone:
            rows.view(self._ranks.size(), -1).copy_(own_row.clone())
            return
        self._wait_for(Need.GATHER_FOR_BACKWARD if in_backward else Need.GATHER_FOR_FORWARD, number)
        collectives.gather(rows, own_row, self._ranks)

    def reduce_all(self, number: int, own_row: torch.Tensor, rows: torch.Tensor) -> None:
        """Fills `own_row` with this rank's shards of the mean gradients of that bundle."""
        if self.is_alone:
            own_row.copy_(rows.view(self._ranks.size(), -1)[0])
            return
        self._wait_for(Need.REDUCE, number)
        collectives.scatter_mean(own_row, rows, self._ranks, self.scratch)

    def reduce_some(
        self, number: int, columns: Mapping[int, torch.Tensor]
    ) -> dict[int, torch.Tensor]:
        """Does that where this rank has gradients for some of the parameters. Returns theirs."""
        bundle = self._bundle(number)
        rows = bundle.rows_of(columns)
        own_row = rows.new_empty(rows.shape[1])
        self.reduce_all(number, own_row, rows)
        means = dict(enumerate(own_row.split(bundle.widths)))
        for index in means.keys() - columns.keys():
            self._keep_gradient(bundle, index, means.pop(index))
        return means

    def meet(self) -> None:
        """Waits until all ranks have called it, and fails if one has gone past."""
        if not self.is_alone:
            self._wait_for(Need.ALL_RANKS, 0)

    def settle(self) -> None:
        """Serves the other ranks until none of them needs anything."""
        if not self.is_alone:
            self._wait_for(Need.NOTHING, 0)

    @contextmanager
    def apart_from_streams(self) -> Iterator[None]:
        """Runs work that FSDP2 does not know of, and has not ordered among its device's streams."""
        self._group.device.synchronize()
        with torch.no_grad():
            yield
        self._group.device.synchronize()

    def _wait_for(self, need: Need, number: int) -> None:
        """Serves the more urgent requests of other ranks, until it is this one's turn."""
        # A forward pass meets the units in their order, and a backward pass in the opposite one.
        urgency = number if need == Need.GATHER_FOR_FORWARD else _MOST_BUNDLES - 1 - number
        request = need * _MOST_BUNDLES + urgency
        while True:
            known = len(self._bundles)
            numbers = [-request, known, -known, need == Need.NOTHING]
            negated, most_known, negated_fewest, any_is_done = self._group.max_at_once(
                numbers, _TAG
            )
            chosen_need, chosen = divmod(int(-negated), _MOST_BUNDLES)
            if chosen_need != Need.GATHER_FOR_FORWARD:
                chosen = _MOST_BUNDLES - 1 - chosen
            fewest_known = -negated_fewest
            if most_known != fewest_known and chosen >= min(self._first_derived, fewest_known):
                raise _copy_on_some_ranks()
            if chosen_need == Need.ALL_RANKS and any_is_done:
                raise _number_on_some_ranks()
            if -negated == request:
                return
            with self.apart_from_streams():
                self._serve(Need(chosen_need), self._bundle(chosen))

    def _serve(self, need: Need, bundle: Bundle) -> None:
        if need != Need.REDUCE:
            own_row = bundle.own_row()
            rows = own_row.new_empty(bundle.ranks * len(own_row))
            collectives.gather(rows, own_row, self._ranks)
            return
        rows = bundle.rows_of({})
        own_row = rows.new_empty(rows.shape[1])
        collectives.scatter_mean(own_row, rows, self._ranks, self.scratch)
        for index, mean in enumerate(own_row.split(bundle.widths)):
            self._keep_gradient(bundle, index, mean)

    def _bundle(self, number: int) -> Bundle:
        bundle = self._bundles[number]()
        if bundle is None:
            raise _copy_on_some_ranks()
        return bundle


def _copy_on_some_ranks() -> Failed:
    return Failed(
        "a copy of sharded weights was used, and some ranks have not made the same copies.\n"
        "Each rank holds a shard of a copy, so make every copy on all ranks, and keep it."
    )


def _number_on_some_ranks() -> Failed:
    return Failed(
        "only some ranks read, logged or pickled a value that is computed from sharded tensors, "
        "such as a gradient's norm.\nEach rank has a part of it. Call .item() or .full_tensor() on "
        "every rank, and use the result on rank 0."
    )
