"""Cores and GPUs for each rank."""

import os

import pytest

from tests.launch.helpers import config_of, join_request
from trainer_app.errors import Refused
from trainer_app.launch import hardware
from trainer_app.launch.rendezvous import membership
from trainer_app.plan.topology import Topology


def assignments(count, gpus=lambda index: "all", cpus=lambda index: "all"):
    """Of agents on one host."""
    return membership.assign(
        [join_request(i, count, per_rank=count > 1, host="a", gpus=gpus(i), cpus=cpus(i)) for i in range(count)]
    )


@pytest.mark.parametrize(
    ("affinity", "quota", "env", "assignment", "ranks", "cores"),
    [
        (8, None, {}, assignments(1)[0], 2, 4),
        (64, 8.0, {}, assignments(1)[0], 2, 4),
        (64, 0.5, {}, assignments(1)[0], 2, 1),
        (64, None, {"SLURM_CPUS_ON_NODE": "12"}, assignments(1)[0], 4, 3),
        (64, None, {}, assignments(4)[0], 1, 16),
        (6, None, {}, assignments(4, cpus=str)[0], 1, 6),  # each is bound to cores of its own
        (
            64,
            None,
            {"SLURM_STEP_ID": "0", "SLURM_CPUS_PER_TASK": "5", "SLURM_GTIDS": "0,1,2,3"},
            assignments(4)[0],
            1,
            5,
        ),
        (64, None, {"SLURM_STEP_ID": "0", "SLURM_CPUS_PER_TASK": "20", "SLURM_GTIDS": "0"}, assignments(4)[0], 1, 5),
    ],
)
def test_cores_per_rank(monkeypatch, affinity, quota, env, assignment, ranks, cores):
    monkeypatch.setattr(hardware, "affinity", lambda: list(range(affinity)))
    monkeypatch.setattr(hardware, "cgroup_cores", lambda: quota)
    for name in [name for name in os.environ if name.startswith("SLURM")]:
        monkeypatch.delenv(name)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert hardware.cores_per_rank(assignment, ranks) == cores


@pytest.mark.parametrize(
    ("line", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000", "cpu.max": "800000 100000"}, 2.5),
        ("0::/a", {"a/cpu.max": "max 100000"}, None),
        ("3:cpu:/a", {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_tightest_cgroup_quota(tmp_path, line, files, cores):
    for name, text in {"own": line, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert hardware.cgroup_cores(tmp_path, tmp_path / "own") == cores


@pytest.mark.parametrize(
    ("overrides", "topology", "agents", "visible", "gpus"),
    [
        ("", Topology("local", devices=2), assignments(1), 4, [[0, 1]]),
        ("trainer.devices=auto", Topology("local"), assignments(1), 3, [[0, 1, 2]]),
        ("trainer.devices=[1,3]", Topology("local", devices=2), assignments(1), 4, [[1, 3]]),
        ("", Topology("local", devices=2), assignments(1), 0, [[None, None]]),
        ("trainer.accelerator=cpu", Topology("local", devices=2), assignments(1), 4, [[None, None]]),
        ("", Topology("srun", per_rank=True), assignments(2), 2, [[0], [1]]),
        ("", Topology("srun", per_rank=True), assignments(2, gpus=str), 1, [[0], [0]]),  # each sees only its own
        ("trainer.devices=[1,3]", Topology("torchrun", per_rank=True), assignments(2), 4, [[1], [3]]),
        ("", Topology("rehearsal", devices=2), assignments(2), 4, [[0, 1], [2, 3]]),
        ("", Topology("rehearsal", devices=2), assignments(2), 3, [[None, None]] * 2),
    ],
)
def test_gpus_are_assigned(overrides, topology, agents, visible, gpus):
    assert [
        hardware.assign(config_of(overrides).trainer, topology, assignment, visible) for assignment in agents
    ] == gpus


@pytest.mark.parametrize(("overrides", "visible"), [("", 2), ("trainer.accelerator=gpu", 0)])
def test_too_few_gpus_are_refused(overrides, visible):
    with pytest.raises(Refused, match=f"needs 4 GPUs on .*, which has {visible}"):
        hardware.assign(config_of(overrides).trainer, Topology("local", devices=4), assignments(1)[0], visible)
