"""command=verify: whether a layout trains the same run as one process does, and if not, why."""
