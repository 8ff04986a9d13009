"""From scontrol's description of a job to the GPUs that our step asks for."""

import os

import pytest

from trainer_app.launch.slurm import allocation, scontrol

DETAILS = (
    "JobId=7 NumNodes=4 JOB_GRES=gpu:11 "
    "Nodes=gpu[08-09] CPU_IDs=0-3,8 Mem=64 GRES=nic:1(IDX:0),gpu:a100:4(IDX:0,2-4) "
    "Nodes=mixed CPU_IDs=0 Mem=0 GRES=gpu:1g.10gb:2(IDX:0-1),gpu:1(IDX:2) "
    "Nodes=bare CPU_IDs=0 Mem=0 GRES= MinCPUsNode=1"
)


@pytest.mark.parametrize(
    ("hosts", "options"),
    [
        ([], ["--gpus=11"]),
        (["gpu08", "gpu09"], ["--gpus-per-node=4"]),
        (["gpu09", "mixed"], ["--gpus=7"]),
        (["gpu08"], ["--gpus=4"]),
        (["bare"], []),
    ],
)
def test_a_step_asks_for_all_gpus_of_its_hosts(monkeypatch, hosts, options):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(scontrol, "run", lambda *arguments: DETAILS)
    assert allocation.gpu_options(hosts) == options


@pytest.mark.parametrize("prefix", ["", "gres:", "gres/"])
def test_a_step_asks_again_for_the_jobs_other_resources(monkeypatch, prefix):
    asked = ",".join(prefix + resource for resource in ("gpu:a100:4", "nic", "gpumem:10G"))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(scontrol, "run", lambda *arguments: f"{DETAILS} TresPerNode={asked}")
    assert allocation.gpu_options([]) == ["--gpus=11", "--gres=nic,gpumem:10G"]


@pytest.mark.parametrize(
    ("name", "value", "options"),
    [
        ("SLURM_GPUS_PER_TASK", "a100:2", ["--gpus=8"]),
        ("SLURM_TRES_PER_TASK", "cpu=8,gres/gpu:a100=2", ["--gpus=8"]),
        ("SLURM_TRES_PER_TASK", "gres/gpu:1,cpu:8", ["--gpus=4"]),
        ("SLURM_TRES_PER_TASK", "cpu=8", []),
        ("SLURM_NTASKS_PER_GPU", "2", ["--gpus=2"]),
    ],
)
def test_without_scontrol_the_tasks_gpus_are_added_up(monkeypatch, name, value, options):
    monkeypatch.setattr(os, "environ", {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", name: value})
    monkeypatch.setattr(scontrol, "run", lambda *arguments: None)
    assert allocation.gpu_options([]) == options
