"""Where a loader's worker makes the socket through which it hands over its tensors."""

import multiprocessing.util
import os
import tempfile

from trainer_app.compat.patching import replaced

# A socket's path has at most 103 bytes on macOS, of which multiprocessing's own names take 32.
_LONGEST_FOLDER = 70


def keep_path_short() -> None:
    """Has this process make its sockets under /tmp, if their paths in TMPDIR would be too long.

    The error would be raised in a thread of the worker's, and the rank would wait for ever.
    """
    if len(os.fsencode(tempfile.gettempdir())) > _LONGEST_FOLDER and os.access("/tmp", os.W_OK):
        with replaced(tempfile, "tempdir", "/tmp"):
            multiprocessing.util.get_temp_dir()  # It makes the folder once, and remembers it.
