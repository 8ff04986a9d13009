"""Train a PyTorch model as the same run on any devices, nodes and accumulation."""

TYPE_CHECKING = False  # type checkers take this for typing's, which is slow to import
if TYPE_CHECKING:
    from trainer_app.api import Result, RunError, run

__all__ = ["Result", "RunError", "run"]


def __getattr__(name: str) -> object:
    """Imports the Python interface when it is first used, so that importing this stays cheap."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from trainer_app import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
