"""Refuses the arguments that Hydra would ignore in silence, or fail on without naming them."""

import argparse
from pathlib import Path

from trainer_app.commands.job import quoted
from trainer_app.config.compose import CONF
from trainer_app.config.hidden_files import import_advice
from trainer_app.errors import Refused
from trainer_app.runs.folder import RunFolder


def check(arguments: list[str]) -> None:
    """Checks a command line before Hydra reads it."""
    _check_config_dir(arguments)
    if "command=import" not in arguments:  # whose overrides are for another project's groups
        _check_group_options(arguments)


def _check_config_dir(arguments: list[str]) -> None:
    """Refuses a --config-dir whose own config.yaml is meant. Hydra would take the built-in one."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", nargs="?")
    parser.add_argument("--config-name", "-cn", nargs="?")
    parser.add_argument("--config-path", "-cp", nargs="?")
    flags, _ = parser.parse_known_args(arguments)
    if not flags.config_dir or flags.config_path:
        return
    given = Path(flags.config_dir)
    if not (given / "config.yaml").is_file() or CONF.samefile(given):
        return
    if RunFolder(given).marks() or RunFolder(given).read("plan"):
        raise Refused(
            f"--config-dir {given} is a run's folder, whose config.yaml Hydra would not read.\n"
            f"Start from that run's config with config_from={quoted(str(given))}."
        )
    if flags.config_name in ("config", "config.yaml"):
        raise Refused(
            f"{given / 'config.yaml'} is hidden by the built-in config.yaml.\n"
            f"For a run's config, give its folder as config_from. {import_advice(given)}"
        )


def _check_group_options(arguments: list[str]) -> None:
    """Refuses `logger=null` and its like, for which Hydra raises an error that names no key."""
    for argument in arguments:
        group, _, option = argument.partition("=")
        is_no_name = option.lower() in ("null", "true", "false") or option.isdecimal()
        if is_no_name and group.isidentifier() and (CONF / group).is_dir():
            options = sorted(file.stem for file in (CONF / group).glob("*.yaml"))
            fix = f"Leave it out, or choose from {', '.join(options)}."
            if group == "logger":
                fix = "Use logger=csv, which writes only the run's metrics.csv."
            elif option.isdecimal():
                fix = f"Quote a name that is a number twice: \"{group}='{option}'\"."
            raise Refused(f"{argument} names no option of the group {group}.\n{fix}")
