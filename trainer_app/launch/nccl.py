"""Chooses defaults for NCCL's variables, and leaves alone what the user or the site has set.

NCCL reads its files only for variables that the environment lacks, so a default of ours would
silently replace the site's value.
"""

import ipaddress
import os
import pwd
import socket
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

SITE_FILE = Path("/etc/nccl.conf")

# With any of these, NCCL has been told how to choose its interface.
_INTERFACE_SETTINGS = ("NCCL_SOCKET_IFNAME", "NCCL_COMM_ID", "NCCL_ENV_PLUGIN")
_FAMILIES = {"AF_INET": socket.AF_INET, "AF_INET6": socket.AF_INET6}


def settings() -> dict[str, str]:
    """Returns the variables as NCCL will see them: the environment, and then its files."""
    found = dict(os.environ)
    for path in _config_files():
        with suppress(OSError):
            for line in path.read_text(errors="replace").splitlines():
                name, equals, value = line.partition("=")
                if equals:  # NCCL strips nothing, so a comment has a name that nobody asks for
                    found.setdefault(name, value)
    return found


def _config_files() -> list[Path]:
    if named := os.environ.get("NCCL_CONF_FILE"):
        return [Path(named), SITE_FILE]
    homes = [os.environ.get("HOME")]
    with suppress(KeyError):  # a container's user may have no entry
        homes.append(pwd.getpwuid(os.getuid()).pw_dir)  # NCCL 2.28 looks here, and not in $HOME
    return [*(Path(home, ".nccl.conf") for home in homes if home), SITE_FILE]


def set_interface(interface: str, is_stated: bool) -> None:
    """Sets NCCL_SOCKET_IFNAME, unless NCCL has better grounds for a choice than we have.

    `interface` is launcher.interface if it `is_stated`, and otherwise the one that reaches node 0.
    """
    names = interface if is_stated else _default_interfaces(interface)
    if names:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={names}")


def _default_interfaces(to_node_zero: str) -> str | None:
    """Returns the interfaces that NCCL is to use, or None to leave the choice to it."""
    given = settings()
    if any(name in given for name in _INTERFACE_SETTINGS):
        return None
    addresses = _addresses(_FAMILIES.get(given.get("NCCL_SOCKET_FAMILY", "")))
    own_addresses = addresses.get(to_node_zero)
    if not own_addresses:
        return None
    if any(address.is_loopback for address in own_addresses):  # the job is on one host
        return to_node_zero

    # NCCL prefers every interface whose name begins with "ib", even one that leads nowhere.
    infiniband = [name for name in addresses if name.startswith("ib") and _is_running(name)]
    configured = [
        name for name in infiniband if any(not each.is_link_local for each in addresses[name])
    ]
    if not configured:
        return to_node_zero
    if configured == infiniband:
        return None
    return ",".join(configured)


def _addresses(
    family: int | None,
) -> dict[str, list[ipaddress.IPv4Address | ipaddress.IPv6Address]]:
    """Returns the IP addresses of each interface that has some, of one family if given."""
    families = [family] if family else list(_FAMILIES.values())
    found = {}
    for name, entries in psutil.net_if_addrs().items():
        texts = [entry.address for entry in entries if entry.family in families]
        if texts:
            found[name] = [ipaddress.ip_address(text) for text in texts]
    return found


def _is_running(interface: str) -> bool:
    with suppress(OSError, KeyError):  # a sandbox may have no /proc
        return psutil.net_if_stats()[interface].isup
    return False


def set_diagnostics(log_folder: Path | None) -> None:
    """Has NCCL print its warnings, and torch record the collectives and dump them on an error.

    None of this sets a time limit: the supervisor alone decides what is a hang.
    """
    given = settings()

    def set_default(name: str, value: str, *synonyms: str) -> None:
        if not any(each in given for each in (name, *synonyms)):
            os.environ[name] = value

    set_default("NCCL_DEBUG", "WARN")
    # Torch 2.8 has renamed this variable, and warns on every rank that has the old name.
    if metadata.version("torch").startswith(("2.6.", "2.7.")):
        set_default("TORCH_NCCL_TRACE_BUFFER_SIZE", "2000", "TORCH_FR_BUFFER_SIZE")
    else:
        set_default("TORCH_FR_BUFFER_SIZE", "2000", "TORCH_NCCL_TRACE_BUFFER_SIZE")
    if log_folder:
        prefix = str(log_folder / "nccl_trace_rank_")
        set_default("TORCH_NCCL_DEBUG_INFO_TEMP_FILE", prefix, "TORCH_FR_DUMP_TEMP_FILE")
