"""The errors that users see as one message, without a traceback."""

NOT_ON_WINDOWS = (
    "trainer_app does not run on Windows itself. Install it inside WSL 2, which is Linux."
)


class Failed(Exception):
    """The job cannot go on (exit 1). The text names the cause and the fix."""


class Refused(Failed):
    """The input cannot be run (exit 2, or 1 once training has begun).

    The text names the cause and the fix.
    """
