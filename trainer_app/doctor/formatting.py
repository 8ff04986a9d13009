"""Writes lists of names, sizes and speeds for the doctor's messages."""

from trainer_app.phrases import listed

_MAX_NAMES = 6


def format_names(names: list[str]) -> str:
    """Returns the first few names, and how many more there are."""
    return listed(names, _MAX_NAMES)


def format_size(size: float) -> str:
    """Returns a number of bytes in GiB or MiB."""
    if size >= 2**30:
        return f"{size / 2**30:.1f} GiB"
    return f"{size / 2**20:.0f} MiB"


def format_speed(bytes_per_second: float) -> str:
    """Returns a speed in GB/s or MB/s."""
    if bytes_per_second >= 1e9:
        return f"{bytes_per_second / 1e9:.2f} GB/s"
    return f"{bytes_per_second / 1e6:.3g} MB/s"
