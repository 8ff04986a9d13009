"""Reads a YAML file, and tells which kind of source it is."""

from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer_app.errors import Refused
from trainer_app.importing.tree import walk

EXPECTED = "Give a LightningCLI YAML file, or the primary config file of a Hydra project."
_CLI_SECTIONS = {"model", "data", "trainer", "fit", "seed_everything"}


def read_yaml(path: Path) -> Any:
    """Returns a file's content as plain values, with `1e-4` as a number."""
    try:
        # From bytes, YAML's reader finds the encoding: PowerShell saves output as UTF-16.
        with path.open("rb") as file:
            return OmegaConf.to_container(OmegaConf.load(file))
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise Refused(f"{path} is not valid YAML:\n{str(error).strip()}\n{EXPECTED}") from None
    except OSError as error:
        raise Refused(f"{path} cannot be read: {error.strerror or error}.\n{EXPECTED}") from None


def check_is_a_config_file(path: Path) -> None:
    """Refuses a path that is missing, a folder or a script, and lists the YAML files near it."""
    if path.is_file() and path.suffix != ".py":
        return
    folder = path.parent
    if path.is_dir():
        problem, folder = "is a folder", path
    elif path.exists():
        problem = "is not a YAML file"
    else:
        problem = "does not exist"
    nearby = sorted([*folder.glob("*.y*ml"), *folder.glob("conf*/*.y*ml")])
    names = [str(file) for file in nearby if not file.name.startswith(".")][:8]
    found = f" There is {', '.join(names)}." if names else ""
    raise Refused(f"source={path} {problem}.{found}\n{EXPECTED}")


def is_hydras(path: Path, content: Any, overrides: list[str], has_hydra_script: bool) -> bool:
    """Returns true for a Hydra config and false for LightningCLI's. Anything else is refused."""
    if not isinstance(content, dict) or not content:
        found = "a list" if isinstance(content, list) else "no settings"
        raise Refused(f"{path} holds {found}.\n{EXPECTED}")
    if isinstance(content.get("defaults"), list) or "hydra" in content:
        return True
    names = [key[-1] for key, _ in walk(content) if key]
    if "class_path" in names or "seed_everything" in content:
        return False
    if (
        has_hydra_script
        or "_target_" in names
        or any("_target_" in override for override in overrides)
    ):
        return True
    if any(str(name).partition(".")[0] in _CLI_SECTIONS for name in content):
        return False
    top_keys = ", ".join(str(name)[:40] for name in list(content)[:8])
    raise Refused(
        f"{path} has no defaults list, _target_, class_path or model. It has: {top_keys}.\n"
        f"{EXPECTED}"
    )
