"""What Slurm is asked for."""

from pathlib import Path

import pytest

from tests.launch.helpers import config_of
from trainer_app.errors import Refused
from trainer_app.launch.slurm import options


def script(overrides):
    return options.script(options.from_launcher(config_of(overrides)), Path("/runs/a"))


def sbatch_options(overrides):
    return [line.removeprefix("#SBATCH --") for line in script(overrides).splitlines() if line.startswith("#SBATCH")]


def test_every_key_is_in_the_script():
    keys = "partition=p time=20-00:00:00 mem=64G exclude=[a,b] account=lab constraint=ib qos=long gpu_type=a100"
    more = "sbatch.mail-type=END sbatch.exclusive=true setup=[first,second]"
    overrides = " ".join(f"launcher.{key}" for key in f"{keys} {more}".split())
    overrides += " trainer.num_nodes=5 trainer.devices=4 data.num_workers=2 name=mine"
    expected = (
        "account=lab constraint=ib cpus-per-task=12 exclude=a,b exclusive gpus-per-node=a100:4 job-name=mine "
        "mail-type=END mem=64G nodes=5 ntasks-per-node=1 open-mode=append output=/runs/a/.submitit/%j/%j_0_log.out "
        "partition=p qos=long requeue signal=USR2@120 time=28800"
    )
    assert sorted(sbatch_options(overrides)) == expected.split()
    assert "first\nsecond\n" in script(overrides).partition("srun ")[0]


@pytest.mark.parametrize("overrides", ["trainer.accelerator=cpu", "launcher.sbatch.gres=gpu:2"])
def test_gpus_are_not_asked_for_on_the_cpu_or_twice(overrides):
    assert "gpus-per-node=1" in sbatch_options("")
    assert not [option for option in sbatch_options(overrides) if option.startswith("gpus")]


def test_a_raw_option_replaces_ours():
    assert [each for each in sbatch_options("launcher.sbatch.cpus_per_task=9") if "cpus" in each] == ["cpus-per-task=9"]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("launcher.sbatch.nodes=3", "follows from"),
        ("launcher.sbatch.ntasks-per-gpu=1", "each node gets one task"),
        ("trainer.devices=auto", "Give a count"),
        ("trainer.devices=4 launcher.sbatch.gpus-per-task=1", "too few GPUs"),
        ("trainer.devices=4 launcher.sbatch.gres=gpu:a100:2", "ask for 4"),
        ("trainer.devices=4 trainer.num_nodes=2 launcher.sbatch.gpus=4", "ask for 8"),
    ],
)
def test_what_cannot_be_asked_for_is_refused(overrides, words):
    with pytest.raises(Refused, match=words):
        script(overrides)
