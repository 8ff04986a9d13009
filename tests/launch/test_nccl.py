"""Our defaults for NCCL's variables, beside the user's and the site's settings."""

import os
import socket
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest

from tests.launch.helpers import witness, witnessed
from tests.oracle import arguments
from trainer_app.launch import nccl
from trainer_app.launch.ranks import nccl_status


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A folder for NCCL's files, and an environment without its variables."""
    monkeypatch.setattr(nccl, "SITE_FILE", tmp_path / "site.conf")
    monkeypatch.setattr(nccl.pwd, "getpwuid", lambda _: SimpleNamespace(pw_dir=tmp_path / "passwd"))
    (tmp_path / "passwd").mkdir()
    with mock.patch.dict(os.environ, {"HOME": str(tmp_path)}, clear=True):
        yield tmp_path


def chosen(interface="eth0", is_stated=False, down=(), **more):
    addresses = {"lo": "127.0.0.1", "eth0": "10.0.0.1", **more}
    entries = {
        name: [SimpleNamespace(family=socket.AF_INET6 if ":" in address else socket.AF_INET, address=address)]
        for name, address in addresses.items()
    }
    states = {name: SimpleNamespace(isup=name not in down) for name in addresses}
    with mock.patch.multiple(psutil, net_if_addrs=lambda: entries, net_if_stats=lambda: states):
        nccl.set_interface(interface, is_stated)
    return os.environ.pop("NCCL_SOCKET_IFNAME", None)


@pytest.mark.parametrize("file", ["site.conf", ".nccl.conf", "passwd/.nccl.conf"])
def test_an_interface_in_a_file_yields_only_to_launcher_interface(home, file):
    (home / file).write_text("#NCCL_SOCKET_IFNAME=bond0\nNCCL_DEBUG=INFO\n")
    assert chosen() == "=eth0"
    (home / file).write_text("NCCL_DEBUG=INFO\nNCCL_SOCKET_IFNAME==bond0")
    assert chosen() is None
    assert chosen(is_stated=True) == "=eth0"


def test_a_named_file_replaces_the_users_and_not_the_sites(home):
    os.environ["NCCL_CONF_FILE"] = str(home / "named")
    for name in "named", ".nccl.conf", "site.conf":
        (home / name).write_text(f"NCCL_FIRST={name}\nNCCL_{name}=1\n")
    found = {name: value for name, value in nccl.settings().items() if name not in os.environ}
    assert found == {"NCCL_FIRST": "named", "NCCL_named": "1", "NCCL_site.conf": "1"}


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        ({"ib0": "10.1.0.1"}, None),
        ({"ibp3s0": "fd00::1"}, None),
        ({"ib0": "10.1.0.1", "down": ["ib0"]}, "=eth0"),
        ({"ib0": "fe80::1%ib0"}, "=eth0"),
        ({"ib0": "fe80::1%ib0", "ib1": "10.1.0.1"}, "=ib1"),
        ({"ib0": "10.1.0.1", "interface": "lo"}, "=lo"),
        ({"ib0": "10.1.0.1", "is_stated": True}, "=eth0"),
    ],
)
def test_infiniband_is_left_to_nccl_where_it_leads_somewhere(home, host, expected):
    assert chosen(**host) == expected


def test_an_interface_without_the_sites_address_family_is_not_named(home):
    (home / "site.conf").write_text("NCCL_SOCKET_FAMILY=AF_INET6\n")
    assert chosen() is None


@pytest.mark.parametrize(
    ("torch_version", "name"), [("2.6.0+cu124", "TORCH_NCCL_TRACE_BUFFER_SIZE"), ("2.11.0", "TORCH_FR_BUFFER_SIZE")]
)
def test_diagnostics_are_turned_on_unless_they_are_set(home, monkeypatch, torch_version, name):
    monkeypatch.setattr(nccl.metadata, "version", lambda _: torch_version)
    with mock.patch.dict(os.environ):
        nccl.set_diagnostics(home)
        nccl_status.choose_port()
        assert os.environ["NCCL_DEBUG"] == "WARN"
        assert {key: value for key, value in os.environ.items() if "BUFFER_SIZE" in key} == {name: "2000"}
        assert os.environ["TORCH_NCCL_DEBUG_INFO_TEMP_FILE"].startswith(str(home))
        assert os.environ["NCCL_RAS_ADDR"].startswith("127.0.0.1:")
    (home / "site.conf").write_text("NCCL_DEBUG=INFO\nNCCL_RAS_ADDR=localhost:1\n")
    os.environ.update(TORCH_FR_BUFFER_SIZE="0", TORCH_FR_DUMP_TEMP_FILE="mine")
    before = dict(os.environ)
    nccl.set_diagnostics(home)
    nccl_status.choose_port()
    assert dict(os.environ) == before


@pytest.mark.parametrize(("more", "expected"), [([], None), (["launcher.interface=lo"], "=lo")])
def test_a_rank_leaves_the_interface_to_the_file(app, more, expected):
    (app.cwd / "nccl.conf").write_text("NCCL_SOCKET_IFNAME=bond0\n")
    app.train(*arguments(epochs=1), witness("NCCL_SOCKET_IFNAME"), *more, env={"NCCL_CONF_FILE": "nccl.conf"})
    assert witnessed(app, "NCCL_SOCKET_IFNAME") == [expected]
