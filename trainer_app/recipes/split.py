"""Dividing a sequence into train, val and test, by arithmetic alone."""

from trainer_app.errors import Refused
from trainer_app.recipes.checks import check_count, check_number


class Split:
    """The positions of one split among `total` items.

    Held-out items lie at even distances, so every file or class gives its share. They do not depend on the seed,
    so the scores of different runs can be compared. A fraction above 0 holds out at least one item.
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
        """`found` says what the items were made from, for the message when they are too few."""
        if name not in ("train", "val", "test"):
            raise Refused(f"A data set's split must be train, val or test, not {name!r}.")
        check_number("data.val_fraction", val_fraction, below=1)
        check_number("data.test_fraction", test_fraction, below=1)
        if val_fraction + test_fraction >= 1:
            raise Refused(
                f"data.val_fraction={val_fraction} and data.test_fraction={test_fraction} leave nothing to train on.\n"
                "Lower them, so that their sum is below 1."
            )
        if max_held_out is not None:
            check_count("data.max_held_out", max_held_out)
        val, test = (
            max(1, min(round(total * fraction), max_held_out or total)) if fraction else 0
            for fraction in (val_fraction, test_fraction)
        )
        if total <= val + test:
            raise Refused(
                f"{found}, which is too short: it makes {total} of the {val + test + 1} samples that are needed\n"
                "to have one in each split. Point data.path at more data."
            )
        self.name, self.total, self.held, self.test = name, total, val + test, test
        self.length = {"train": total - val - test, "val": val, "test": test}[name]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> int:
        if not 0 <= index < self.length:
            raise IndexError(f"sample {index} of {self.length}")
        index = int(index)  # NumPy's integers would overflow below.
        if self.name == "train":
            return _left(index, self.total, self.held)
        among_held = (_taken if self.name == "test" else _left)(index, self.held, self.test)
        return _taken(among_held, self.total, self.held)


def _taken(index: int, total: int, count: int) -> int:
    """Where the index-th of `count` items lies, when they are taken evenly from `total`."""
    return ((index + 1) * total - 1) // count


def _left(index: int, total: int, count: int) -> int:
    """Where the index-th of the items that `_taken` leaves lies."""
    return index * total // (total - count)
