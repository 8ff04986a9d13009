"""Decides whether this process forks its children, or spawns them as fresh interpreters."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from trainer_app.protocol import signals
from trainer_app.runs.files import has_proc

_is_forbidden = False


def is_allowed() -> bool:
    """Returns whether to fork."""
    return not _is_forbidden and _platform_forks()


@contextmanager
def forbidden() -> Iterator[None]:
    """Has children spawned during the block, since this process may have used threads or CUDA."""
    global _is_forbidden
    was_forbidden = _is_forbidden
    _is_forbidden = True
    try:
        yield
    finally:
        _is_forbidden = was_forbidden


@functools.cache
def _platform_forks() -> bool:
    """macOS has a fork that its own libraries do not survive, and a sandbox's fork may fail."""
    if not has_proc() or not signals.can_die_with_parent():
        return False
    try:
        child = os.fork()
    except Exception:
        return False
    if child == 0:
        os._exit(0)
    with suppress(ChildProcessError):  # SIGCHLD is ignored, so it is gone already
        os.waitpid(child, 0)
    return True
