import pytest

from tests.harness import COMMAND
from tests.oracle import arguments
from tests.wandb_files import offline_runs

pytestmark = pytest.mark.cluster


def test_one_run_under_mpirun(app, cluster):
    command = ["mpirun", "-x", "PYTHONPATH", "-H", "node1,node2", *COMMAND, *arguments(), "logger=wandb"]
    app.shell(*cluster.on("node1", *command), env=cluster.env).wait()
    (folder,) = app.cwd.glob("outputs/*/*")
    (run,) = offline_runs(folder)
    assert (run.config["plan"]["world_size"], len(run.rows), run.closed) == (2, 10, True)
