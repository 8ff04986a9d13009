"""Divides a sequence into train, val and test, by arithmetic alone."""

from trainer_app.errors import Refused
from trainer_app.recipes.common.checks import check_count, check_number


class Split:
    """The positions of one split's items, among `total` items.

    The val and test items, which are called held out, lie at even distances, so every file or class
    gives its share. They do not depend on the seed, so the scores of different runs can be
    compared. A fraction above 0 holds out at least one item.

    Args:
        name: One of "train", "val" and "test".
        max_held_out: The most items that val may have, and the most that test may have.
        found: Says what the items were made from, for the message when they are too few.
    """

    def __init__(
        self,
        name: str,
        total: int,
        val_fraction: float,
        test_fraction: float,
        max_held_out: int | None,
        found: str,
    ) -> None:
        if name not in ("train", "val", "test"):
            raise Refused(f"A data set's split must be train, val or test, not {name!r}.")
        _check_settings(val_fraction, test_fraction, max_held_out)
        val_count = _held_out_count(total, val_fraction, max_held_out)
        test_count = _held_out_count(total, test_fraction, max_held_out)
        held_count = val_count + test_count
        if total <= held_count:
            raise Refused(
                f"{found}, which is too short: "
                f"it makes {total} of the {held_count + 1} samples that are needed\n"
                "to have one in each split. Point data.path at more data."
            )
        lengths = {"train": total - held_count, "val": val_count, "test": test_count}
        self.name = name
        self.total = total
        self.held = held_count
        self.test = test_count
        self.length = lengths[name]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> int:
        """Returns the position, among all items, of this split's item number `index`."""
        if not 0 <= index < self.length:
            raise IndexError(f"sample {index} of {self.length}")
        index = int(index)  # NumPy's integers would overflow below.
        if self.name == "train":
            return _position_of_unpicked(index, self.total, self.held)
        # The test items are picked from the held-out ones as those are picked from all.
        if self.name == "test":
            index_in_held_out = _position_of_picked(index, self.held, self.test)
        else:
            index_in_held_out = _position_of_unpicked(index, self.held, self.test)
        return _position_of_picked(index_in_held_out, self.total, self.held)


def _check_settings(val_fraction: float, test_fraction: float, max_held_out: int | None) -> None:
    check_number("data.val_fraction", val_fraction, below=1)
    check_number("data.test_fraction", test_fraction, below=1)
    if val_fraction + test_fraction >= 1:
        raise Refused(
            f"data.val_fraction={val_fraction} and data.test_fraction={test_fraction} "
            "leave nothing to train on.\n"
            "Lower them, so that their sum is below 1."
        )
    if max_held_out is not None:
        check_count("data.max_held_out", max_held_out)


def _held_out_count(total: int, fraction: float, max_held_out: int | None) -> int:
    if fraction == 0:
        return 0
    count = round(total * fraction)
    if max_held_out is not None:
        count = min(count, max_held_out)
    return max(1, count)


def _position_of_picked(index: int, total: int, picked: int) -> int:
    """Returns where picked item number `index` lies, when so many are picked evenly from all."""
    return ((index + 1) * total - 1) // picked


def _position_of_unpicked(index: int, total: int, picked: int) -> int:
    """Returns where item number `index` lies of those that `_position_of_picked` leaves."""
    return index * total // (total - picked)
