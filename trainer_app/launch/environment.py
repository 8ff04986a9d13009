"""The variables that ranks run with."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from trainer_app.config import secrets
from trainer_app.config.schema import Config
from trainer_app.errors import Refused
from trainer_app.protocol.rank import Place

_FORWARDED = re.compile(
    r"(NCCL|TORCH_NCCL|GLOO|WANDB)_\w+|(OMP|MKL)_NUM_THREADS|PYTORCH_\w*ALLOC_CONF"
)


def stated(config: Config) -> dict[str, str]:
    """launcher.env, with the values that it takes from this process's environment."""
    env = config.launcher.env
    for name, value in env.items():
        if value is None and name not in os.environ:
            raise Refused(
                f"launcher.env.{name}=null forwards {name}, which is not set here.\nExport it first."
            )
    texts = {
        name: str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in env.items()
    }
    return {name: os.environ[name] if env[name] is None else text for name, text in texts.items()}


def typed_secrets(config: Config) -> list[str]:
    """A warning for each secret that the user wrote into launcher.env."""
    return [
        f"launcher.env.{name} looks like a secret, and is stored with the config.\n"
        f"Export {name} in your shell, and write +launcher.env.{name}=null to forward it without storing it."
        for name, value in config.raw.get("launcher", {}).get("env", {}).items()
        if secrets.looks_secret(name) and isinstance(value, str) and not secrets.masked_names(value)
    ]


def forwarded(config: Config) -> dict[str, str]:
    """What a node that does not inherit this environment needs of it."""
    named = {
        *secrets.masked_names(config.raw),
        *(name for name, v in config.launcher.env.items() if v is None),
    }
    return {
        name: value
        for name, value in os.environ.items()
        if name in named or _FORWARDED.fullmatch(name)
    }


@contextmanager
def applied(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets variables for one job of a sweep and not for the next."""
    before, path = dict(os.environ), list(sys.path)
    os.environ.update(variables)
    sys.path[:0] = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update({name: before[name] for name in variables.keys() & before.keys()})
        sys.path[:] = path


def enter(place: Place, interface: str | None) -> None:
    """In a rank: torch's usual variables, and defaults for those that the user left unset."""
    numbers = {
        "RANK": place.rank,
        "WORLD_SIZE": place.world_size,
        "LOCAL_RANK": place.local_rank,
        "LOCAL_WORLD_SIZE": place.devices,
        "NODE_RANK": place.node,
        "GROUP_RANK": place.node,
        "MASTER_PORT": place.port,
    }
    os.environ.update(
        {name: str(number) for name, number in numbers.items()}, MASTER_ADDR=place.address
    )
    os.environ.setdefault("OMP_NUM_THREADS", str(place.cores))
    if interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
