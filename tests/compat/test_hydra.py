"""Fails when a private part of Hydra in compat/hydra.py moves."""

import pytest
from hydra import compose, initialize
from hydra.plugins.config_source import ConfigSource
from omegaconf import OmegaConf, ValidationError

from trainer_app.compat.hydra import BASIC_LAUNCHER, BASIC_SWEEPER, accepted_by_omegaconf, headers_read_after_a_bom
from trainer_app.config.attribute_dict import AttributeDict

HEADER = "\ufeff# @package _global_\r\n"


def test_a_header_after_a_bom_is_read_until_the_patch_is_undone():
    with headers_read_after_a_bom():
        assert ConfigSource._get_header_dict(HEADER) == {"package": "_global_"}
    assert ConfigSource._get_header_dict(HEADER) != {"package": "_global_"}


def test_the_default_launcher_and_sweeper_have_these_names():
    with initialize(config_path=None, version_base="1.3"):
        hydra = compose(return_hydra_config=True).hydra
    assert hydra.launcher._target_ == BASIC_LAUNCHER
    assert hydra.sweeper._target_ == BASIC_SWEEPER


def test_omegaconf_takes_our_dict_until_the_patch_is_undone():
    mapping = AttributeDict(a=AttributeDict(b=1))
    with accepted_by_omegaconf(AttributeDict):
        assert OmegaConf.merge({"c": 2}, OmegaConf.create(mapping), mapping) == {"a": {"b": 1}, "c": 2}
    with pytest.raises(ValidationError):
        OmegaConf.create(mapping)
