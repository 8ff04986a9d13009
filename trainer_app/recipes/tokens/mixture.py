"""Says which source each sample of a run comes from. Stored runs depend on this order.

The samples are laid out in rows of `ROW` slots. A source whose share is 312.4 samples in a row has
312 fixed slots, which are spread evenly and are the same in every row. It also gets one of the
spare slots in 40% of the rows. Any `ROW` consecutive samples cover each slot once, and no source
has two spare slots that close, so they hold 312 or 313 of its samples. After some rows the pattern
repeats.
"""

from collections.abc import Sequence

import numpy as np

ROW = 1000
_MOST_ROWS = 1000
LEAST_SHARE = 1 / (ROW * _MOST_ROWS)
_CLOSE_ENOUGH = 1e-4  # the relative error of a share at which more rows are not worth having


class Mixture:
    """An endless sequence of sources, which have these shares of it."""

    def __init__(self, shares: Sequence[float]) -> None:
        exact = np.array(shares, dtype=np.float64)
        rows = _fewest_rows(exact)
        self._quotas = _rounded(exact, rows * ROW)  # each source's samples in the pattern
        self._sources = _pattern(self._quotas, rows)

        # For each place in the pattern, how many places before it have the same source.
        by_source = np.argsort(self._sources, kind="stable")
        self._earlier = np.empty(len(self._sources), dtype=np.int32)
        self._earlier[by_source] = np.concatenate([np.arange(quota) for quota in self._quotas])

    def locate(self, position: int) -> tuple[int, int]:
        """Returns the source of the sample at a position, and how many it has given before."""
        repeats, place = divmod(position, len(self._sources))
        source = int(self._sources[place])
        return source, repeats * int(self._quotas[source]) + int(self._earlier[place])

    def counts_before(self, position: int) -> list[int]:
        """Returns how many samples each source has given before a position."""
        repeats, place = divmod(position, len(self._sources))
        in_pattern = np.bincount(self._sources[:place], minlength=len(self._quotas))
        return (repeats * self._quotas + in_pattern).tolist()


def _fewest_rows(shares: np.ndarray) -> int:
    """Returns the length of the shortest pattern that meets the shares as well as any does."""
    errors = []
    for rows in range(1, _MOST_ROWS + 1):
        wanted = shares * (rows * ROW)
        errors.append(np.abs(_rounded(shares, rows * ROW) / wanted - 1).max())
        if errors[-1] <= _CLOSE_ENOUGH:
            break
    return int(np.argmin(errors)) + 1


def _rounded(shares: np.ndarray, total: int) -> np.ndarray:
    """Divides `total` by the shares into whole numbers. The largest remainders are rounded up."""
    wanted = shares * total
    whole = np.floor(wanted).astype(np.int64)
    by_remainder = np.argsort(whole - wanted, kind="stable")
    whole[by_remainder[: total - whole.sum()]] += 1
    return whole


def _pattern(quotas: np.ndarray, rows: int) -> np.ndarray:
    """Returns the source in each slot, row after row."""
    fixed, spare = np.divmod(quotas, rows)
    spare_slots = ROW - int(fixed.sum())
    owners = _spread_evenly([*fixed.tolist(), spare_slots])
    is_spare = owners == len(quotas)

    table = np.tile(owners.astype(np.int32), (rows, 1))
    # The spare slots are filled a column at a time. A source takes less than a whole column, so
    # where it runs on into the next, its rows there end at least two before those in the first.
    in_turn = np.repeat(np.arange(len(quotas)), spare)
    table[:, is_spare] = in_turn.reshape(spare_slots, rows).T
    return table.ravel()


def _spread_evenly(counts: list[int]) -> np.ndarray:
    """Returns a sequence that holds each number n `counts[n]` times, at even distances."""
    numbers = np.repeat(np.arange(len(counts)), counts)
    times = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in counts])
    return numbers[np.argsort(times, kind="stable")]
