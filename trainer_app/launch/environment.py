"""The environment variables that agents and ranks run with."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from trainer_app.config import secrets
from trainer_app.config.schema import Config
from trainer_app.errors import Refused
from trainer_app.launch import nccl
from trainer_app.protocol.rank import Place

_ALWAYS_FORWARDED = re.compile(
    r"(NCCL|TORCH_NCCL|TORCH_FR|GLOO|WANDB)_\w+|(OMP|MKL)_NUM_THREADS|PYTORCH_\w*ALLOC_CONF"
)


def stated(config: Config) -> dict[str, str]:
    """Returns launcher.env as text. A null stands for the value that this process has."""
    variables = {}
    for name, value in config.launcher.env.items():
        if value is None:
            variables[name] = _inherited(name)
        elif isinstance(value, bool):
            variables[name] = str(value).lower()
        else:
            variables[name] = str(value)
    return variables


def _inherited(name: str) -> str:
    if name not in os.environ:
        raise Refused(
            f"launcher.env.{name}=null forwards {name}, which is not set here.\nExport it first."
        )
    return os.environ[name]


def secret_warnings(config: Config) -> list[str]:
    """Returns a warning for each secret that the user wrote into launcher.env."""
    warnings = []
    for name, value in config.raw.get("launcher", {}).get("env", {}).items():
        is_written_out = isinstance(value, str) and not secrets.masked_names(value)
        if secrets.looks_secret(name) and is_written_out:
            warnings.append(
                f"launcher.env.{name} looks like a secret, and is stored with the config.\n"
                f"Export {name} in your shell, and write +launcher.env.{name}=null "
                "to forward it without storing it."
            )
    return warnings


def forwarded(config: Config) -> dict[str, str]:
    """Returns what a node that does not inherit this process's environment needs of it."""
    named = set(secrets.masked_names(config.raw))
    named.update(name for name, value in config.launcher.env.items() if value is None)
    return {
        name: value
        for name, value in os.environ.items()
        if name in named or _ALWAYS_FORWARDED.fullmatch(name)
    }


@contextmanager
def applied(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets variables during the block, so that one job of a sweep has them and the next does not.

    A PYTHONPATH among them also takes effect in this process.
    """
    previous_values = {name: os.environ.get(name) for name in variables}
    previous_path = list(sys.path)
    os.environ.update(variables)
    sys.path[:0] = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        sys.path[:] = previous_path


def set_rank_variables(place: Place, interface: str | None, is_stated: bool = False) -> None:
    """Sets torch's usual variables in a rank, and defaults for those that the user left unset.

    The interface `is_stated` if it comes from launcher.interface.
    """
    os.environ.update(
        RANK=str(place.rank),
        WORLD_SIZE=str(place.world_size),
        LOCAL_RANK=str(place.local_rank),
        LOCAL_WORLD_SIZE=str(place.devices),
        NODE_RANK=str(place.node),
        GROUP_RANK=str(place.node),
        MASTER_ADDR=place.address,
        MASTER_PORT=str(place.port),
    )
    os.environ.setdefault("OMP_NUM_THREADS", str(place.cores))
    if interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        nccl.set_interface(interface, is_stated)
