"""command=verify: checks that a layout trains the same run as one process, and says why if not."""
