"""Every way of being given GPUs. The ranks are real, and record their GPU in place of training: see `probe/`."""

import pytest

from tests.cluster.helpers import PROBE, SECONDS, TRAIN, gpus_used, seen, without
from tests.launch.helpers import check, witness, witnessed

pytestmark = pytest.mark.cluster
BOUND = "Ask for the GPUs with --gpus-per-node"
REGROUPED = "count as"


def start(bed, way, options, *overrides, before=(), expect=0):
    """Runs the command in a new allocation, and returns all that it said."""
    command = [*before, *TRAIN, *overrides]
    if way == "slurm":
        keys = [f"+launcher.sbatch.{option.removeprefix('--')}" for option in options.split()]
        command += ["launcher=slurm", *keys]
    elif way.startswith("sbatch"):
        script = [*way.split()[1:], *command]
        job = bed.sbatch(options, f"export PYTHONPATH={PROBE['PYTHONPATH']}", list(map(str, script)))
        bed.ended(job, "FAILED" if expect else "COMPLETED")
        return " ".join(bed.log(job).split())
    else:
        command = [way, *options.split(), *command]
    return " ".join(bed.on("ctl", *command, env=PROBE).wait(expect, SECONDS).text.split())


def first_gpus(*counts):
    return " ".join(f"node{node}:{gpu}" for node, gpus in enumerate(counts, 1) for gpu in range(gpus))


@pytest.mark.parametrize(
    ("way", "options", "gpus", "told"),
    [
        ("sbatch", "--gres=gpu:3", [3], []),
        ("sbatch", "--ntasks=2 --gpus-per-node=4", [4], []),
        ("sbatch", "--gres=gpu:2 --ntasks-per-gpu=2", [2], []),
        ("sbatch", "-N2 --gres=gpu:fake:2", [2, 2], []),
        ("sbatch", "-N2 --ntasks-per-node=4 --gpus-per-task=1", [4, 4], []),
        ("sbatch", "-N2 --ntasks=8 --ntasks-per-gpu=1", [4, 4], []),
        ("sbatch", "-N2 --gpus-per-node=2 --exclusive", [4, 4], []),
        ("sbatch", "--gpus=6", [4, 2], [REGROUPED]),
        ("sbatch", "--ntasks=5 --gpus-per-task=fake:1", [4, 1], [REGROUPED]),
        ("sbatch srun", "-N2 --gres=gpu:2", [2, 2], []),
        ("sbatch srun", "-N2 --gpus=8", [4, 4], []),
        ("sbatch srun", "-N2 --ntasks-per-node=2 --gpus-per-node=2", [2, 2], []),
        ("sbatch srun", "--ntasks=2 --gpus-per-task=1", [2], [BOUND]),
        ("sbatch srun", "--gpus=2 --ntasks-per-gpu=1", [2], [BOUND]),
        ("salloc", "--gres=gpu:4", [4], []),
        ("salloc", "--ntasks=3 --ntasks-per-gpu=1", [3], []),
        ("salloc", "--gpus=8", [4, 4], []),
        ("salloc", "-N2 --gpus-per-node=fake:3", [3, 3], []),
        ("salloc", "-N2 --ntasks-per-node=2 --gpus-per-task=2", [4, 4], []),
        ("srun", "--gres=gpu:fake:2", [2], []),
        ("srun", "--gpus=6", [4, 2], [REGROUPED]),
        ("srun", "-N2 --gpus-per-node=4", [4, 4], []),
        ("srun", "-N2 --ntasks-per-node=2 --gpus-per-task=1", [2, 2], [BOUND]),
        ("srun", "--ntasks=2 --gpus-per-task=2", [4], [BOUND, REGROUPED]),
        ("srun", "--ntasks=5 --gpus-per-task=1", [4, 1], [BOUND, REGROUPED]),
        ("srun", "--ntasks=2 --ntasks-per-gpu=1", [2], [BOUND]),
        ("srun", "--gres=gpu:2 : --gres=gpu:2", [2, 2], []),
        ("slurm", "--gres=gpu:fake:2", [2], []),
        ("slurm", "--gpus-per-task=3", [3], []),
    ],
)
def test_each_allocated_gpu_gets_one_rank(app, bed, way, options, gpus, told):
    said = start(bed, way, options)
    assert gpus_used(app) == first_gpus(*gpus), said
    assert said.count("warning:") == len(told) and all(words in said for words in told), said
    if BOUND not in told:  # NCCL needs to see the neighbours
        assert all(len(rank["visible"]) == gpus[rank["host"] == "node2"] for rank in seen(app))


@pytest.mark.parametrize(
    ("options", "overrides", "gpus"),
    [("", ["trainer.devices=3", "launcher.gpu_type=fake"], [3, 3]), ("--gpus=6", [], [4, 2])],
)
def test_a_submitted_job_on_two_nodes(app, bed, options, overrides, gpus):
    start(bed, "slurm", options, "trainer.num_nodes=2", *overrides)
    assert gpus_used(app) == first_gpus(*gpus)


def test_an_uneven_allocation_trains_to_the_same_weights(app, bed):
    job = bed.sbatch("--nodes=2 --gpus=3", [*TRAIN, witness()])
    bed.ended(job)
    check(app["run"], "sbatch", 3, 1)
    assert witnessed(app, "host") == ["node1", "node1", "node2"]
    assert "3 allocated GPUs, but torch finds none" in " ".join(bed.log(job).split())


def test_tasks_that_each_see_their_gpu_as_number_0(app, bed):
    """As under ConstrainDevices=yes, which the test bed lacks."""
    said = start(bed, "srun", "--ntasks=3 --gpus-per-task=1", before=["env", "CUDA_VISIBLE_DEVICES=0"])
    assert [(rank["index"], rank["of_slurm"]) for rank in seen(app)] == [(0, "0"), (0, "1"), (0, "2")]
    assert BOUND in said


def test_the_step_keeps_the_jobs_other_resources(app, bed):
    start(bed, "salloc", "-N2 --gres=gpu:2,nic:1")
    assert gpus_used(app) == first_gpus(2, 2)
    assert {rank["nic"] for rank in seen(app)} == {"mlx4_0"}


def test_the_step_gets_every_gpu_without_scontrol(app, bed):
    path = without(app, bed, "scontrol")
    start(bed, "sbatch", "-N2 --ntasks-per-node=2 --gpus-per-task=1", before=["env", f"PATH={path}"])
    assert gpus_used(app) == first_gpus(2, 2)


@pytest.mark.parametrize(
    ("way", "options", "overrides", "words"),
    [
        (
            "salloc",
            "-N2 --gres=gpu:4",
            ["trainer.devices=3"],
            "uses 6 of the job's 8 allocated GPUs",
        ),
        ("sbatch", "--gpus=2", ["trainer.accelerator=cpu"], "uses 0 of the job's 2 allocated GPUs"),
        ("srun", "--ntasks=2 --gpus-per-node=4", [], "leaves 2 idle. Give srun all of them"),
        ("sbatch srun -N1 -n1", "-N2 --gres=gpu:2", [], "uses 2 of the job's 4 allocated GPUs"),
    ],
)
def test_idle_gpus_are_told_once(bed, way, options, overrides, words):
    assert start(bed, way, options, *overrides).count(words) == 1


@pytest.mark.parametrize(
    ("way", "options", "overrides", "words"),
    [
        ("srun", "--gpus=1 --ntasks-per-gpu=2", [], "Start at most one process for each GPU"),
        ("srun", "-N2 --ntasks=4 --gpus-per-node=2", [], "as with srun --ntasks-per-node=2"),
        ("salloc", "--gpus=6", ["trainer.devices=3"], "needs 3 GPUs on node2, which has 2"),
    ],
)
def test_more_ranks_than_gpus_are_refused(app, bed, way, options, overrides, words):
    assert words in start(bed, way, options, *overrides, expect=2)
    assert not list(app.cwd.glob("seen.*"))


def test_the_plan_in_salloc_has_the_gpus_that_no_variable_tells(bed):
    said = start(bed, "salloc", "-N2 --gres=gpu:3", "command=plan")
    assert "2 nodes × 3 devices" in said and "--gpus-per-node=3" in said
