"""A sweep's jobs and their configs are those that Hydra itself would give."""

import pytest
from hydra import initialize_config_dir
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import flag_override

from trainer_app.commands import grid
from trainer_app.config import compose
from trainer_app.config.variants import Variants


@pytest.fixture
def loader():
    with initialize_config_dir(str(compose.CONF), version_base="1.3"):
        yield GlobalHydra.instance().config_loader()
    HydraConfig.instance().cfg = None


def composed_by_hydra(loader, master, overrides, number):
    composed = loader.load_sweep_config(master, overrides)
    with flag_override(composed, ["readonly", "struct"], False):
        composed.hydra.job.num = composed.hydra.job.id = number
        HydraConfig.instance().set_config(composed)
        hydra = composed.pop("hydra")
    return compose.load(composed, hydra)


@pytest.mark.parametrize(
    ("typed", "compositions"),
    [
        ("seed=range(3) model.lr=range(0.1,0.3,0.1)", 1),
        ("model=gpt,gpt_3m model.context=16,32 data.path=a,'b,c'", 2),
        ("seed=1,2 name=${hydra:job.override_dirname}-${hydra:job.num}-${hydra:runtime.choices.model}", 1),
        ("+mine=1,2 trainer.devices=${mine} freeze=[a],[],b,[c,d]", 2),
        ("+launcher.env={A:1},{B:2} +launcher.env.C=x,null", 2),
        ("+launcher.env.A=1,2 ++launcher.env={A:3}", 2),
        ("name=a,${seed},b ~model.lr", 2),
    ],
)
def test_jobs_equal_hydras_with_few_compositions(loader, monkeypatch, typed, compositions):
    master = loader.load_configuration("config", typed.split(), RunMode.MULTIRUN)
    jobs = grid.expand(typed.split(), loader)
    assert [jobs] == BasicSweeper.split_arguments(OverridesParser.create().parse_overrides(typed.split()), None)
    expected = [composed_by_hydra(loader, master, job, number) for number, job in enumerate(jobs)]
    calls, real = [], loader.load_sweep_config
    monkeypatch.setattr(loader, "load_sweep_config", lambda *args: calls.append(args) or real(*args))
    variants = Variants(loader, master)
    assert [variants.check(job, number) for number, job in enumerate(jobs)] == expected
    assert [variants.load(job, number) for number, job in enumerate(jobs)] == expected
    assert len(calls) == compositions
