"""Fails when the private part of Hydra in compat/hydra.py moves."""

from hydra.plugins.config_source import ConfigSource

from trainer_app.compat.hydra import headers_read_after_a_bom

HEADER = "\ufeff# @package _global_\r\n"


def test_a_header_after_a_bom_is_read_until_the_patch_is_undone():
    with headers_read_after_a_bom():
        assert ConfigSource._get_header_dict(HEADER) == {"package": "_global_"}
    assert ConfigSource._get_header_dict(HEADER) != {"package": "_global_"}
