"""Lets Hydra's tab completion see the --config-dir on the line that is being completed."""

import os
import re

_CONFIG_DIR = re.compile(r"\s(?:--config-dir|-cd)[=\s]+(\S+)\s")


def with_config_dir(arguments: list[str]) -> list[str]:
    """Adds that flag to a shell's query for completions. Hydra alone would ignore it."""
    is_query = arguments[:1] == ["-sc"] and arguments[-1].startswith("query=")
    typed = _CONFIG_DIR.search(os.environ.get("COMP_LINE", ""))
    if not is_query or not typed:
        return arguments
    folder = os.path.expanduser(typed[1])
    if not os.path.isdir(folder):
        return arguments
    return ["--config-dir", folder, *arguments]
