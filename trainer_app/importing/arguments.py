"""Tells our own arguments from the project's, on a command line with `command=import`."""

_OUR_KEYS = ("command=", "source=", "name=", "imports=")
_OUR_FLAGS = ("--help", "-h")
_SCRIPT = "script="


def for_hydra(arguments: list[str]) -> list[str]:
    """Returns the arguments that our own config is composed from.

    That is all of them, unless the command is import: then the rest are the project's overrides.
    """
    if "command=import" not in arguments:
        return arguments
    return [argument for argument in arguments if _is_ours(argument)]


def for_project(arguments: list[str]) -> list[str]:
    """Returns the arguments of an import that are meant for the project's config."""
    return [each for each in arguments if not _is_ours(each) and not each.startswith(_SCRIPT)]


def script(arguments: list[str]) -> str | None:
    """Returns the project's training script, if `script=PATH` names it."""
    for argument in reversed(arguments):
        if argument.startswith(_SCRIPT):
            return argument.removeprefix(_SCRIPT)
    return None


def has_name(arguments: list[str]) -> bool:
    """Returns whether the experiment's name was typed."""
    return any(argument.startswith("name=") for argument in arguments)


def _is_ours(argument: str) -> bool:
    return argument.startswith(_OUR_KEYS) or argument in _OUR_FLAGS
