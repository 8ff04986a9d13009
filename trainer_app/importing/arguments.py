"""Tells our own arguments from the project's, on a command line with `command=import`."""

_OUR_KEYS = ("command=", "source=", "name=")
_OUR_FLAGS = ("--help", "-h")


def for_hydra(arguments: list[str]) -> list[str]:
    """Returns the arguments that our own config is composed from.

    That is all of them, unless the command is import: then the rest are the project's overrides.
    """
    if "command=import" not in arguments:
        return arguments
    return [argument for argument in arguments if _is_ours(argument)]


def for_project(arguments: list[str]) -> list[str]:
    """Returns the arguments of an import that are meant for the project's config."""
    return [argument for argument in arguments if not _is_ours(argument)]


def _is_ours(argument: str) -> bool:
    return argument.startswith(_OUR_KEYS) or argument in _OUR_FLAGS
