"""Writes numbers and lists for messages."""

from collections.abc import Sequence


def count(number: int, noun: str) -> str:
    """Returns a number with its noun, such as "1 rank" or "2 microbatches"."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {plural(noun)}"


def plural(noun: str) -> str:
    """Returns the plural of a regular noun."""
    if noun.endswith(("batch", "ss")):
        return f"{noun}es"
    return f"{noun}s"


def listed(items: Sequence[str], most: int) -> str:
    """Returns the first `most` items and how many more there are, such as "a, b and 3 more"."""
    text = ", ".join(items[:most])
    if len(items) > most:
        text += f" and {len(items) - most} more"
    return text
