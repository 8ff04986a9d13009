"""Train a PyTorch model as the same run on any devices, nodes and accumulation."""

import sys

__all__ = ["Result", "RunError", "run"]


def __getattr__(name: str) -> object:
    """Imports the Python interface when it is first used, so that importing this stays cheap."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    __import__("trainer_app.api")
    return getattr(sys.modules["trainer_app.api"], name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
