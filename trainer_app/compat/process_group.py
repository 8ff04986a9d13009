"""The private parts of torch's process groups."""

from typing import Any


def collective_count(group: Any) -> int:
    """Returns a number that rises with each collective that this rank begins in a process group.

    It asks the backend for each type of device. The group itself would answer for only one of
    them, and in torch 2.6 for none if it has several.
    """
    backends = [group._get_backend(device) for device in group._device_types]
    return sum(backend._get_sequence_number_for_group() for backend in backends)
