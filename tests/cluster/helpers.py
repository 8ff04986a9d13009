"""The command line, pointed at the test bed."""

import os
import re
import shlex
import shutil
import sys
from contextlib import contextmanager, suppress

from tests.harness import COMMAND, PROJECT, ROOT, until
from tests.launch.helpers import free_port
from tests.oracle import arguments
from tests.project import toy

TRAIN = [*COMMAND, *arguments(), "run_dir=run"]
SSH = ["launcher=ssh", "launcher.hosts=[node1,node2]"]
SECONDS = 180
PROBE = {"PYTHONPATH": os.pathsep.join(map(str, (ROOT / "tests" / "cluster" / "probe", PROJECT, ROOT)))}


class Bed:
    def __init__(self, app, cluster):
        self.app, self.cluster = app, cluster
        self.env = cluster.env | {"PATH": os.path.dirname(sys.executable) + os.pathsep + cluster.env["PATH"]}

    def start(self, *overrides, env=None):
        return self.app.start(*overrides, env=self.env | (env or {}))

    def on(self, host, *command, env=None):
        return self.app.shell(*self.cluster.on(host, *command), env=self.env | (env or {}))

    def by_hand(self, *command, second=()):
        """Starts `command` as node 0 on node1, and as node 1 on node2 behind the words `second`."""
        meet = ["trainer.num_nodes=2", "launcher.master_addr=node1", f"launcher.master_port={free_port()}"]
        return [
            self.on("node1", *command, *meet, "launcher.node_rank=0"),
            self.on("node2", *second, *command, *meet, "launcher.node_rank=1"),
        ]

    def sbatch(self, options, *lines):
        """Submits a script, and returns the job's id. A line is a text or a list of words."""
        script = self.app.cwd / "job.sh"
        script.write_text("\n".join(["#!/bin/bash", *(x if isinstance(x, str) else shlex.join(x) for x in lines), ""]))
        return self.on("ctl", "sbatch", "--parsable", "--open-mode=append", *options.split(), script).wait().out.strip()

    def log(self, job):
        paths = [*self.app.cwd.glob(f"slurm-{job}.out"), *self.app.cwd.rglob(f"{job}_0_log.out")]
        return "".join(path.read_text() for path in paths)

    def ended(self, job, state="COMPLETED", seconds=SECONDS):
        until(lambda: job not in self.cluster.queue(), seconds, f"the end of job {job}", every=0.5)
        known = self.cluster.job(job)
        assert known["JobState"] == state, self.log(job)
        return known

    def training(self, job="here"):
        """Waits until a job with the Slow callback has made two steps."""
        until((self.app.cwd / f"training-{job}").exists, SECONDS, f"training in job {job}")

    def processes_on(self, host):
        """This test's, by the network namespace."""
        space, found = self.cluster.call(*self.cluster.on(host, "readlink", "/proc/self/ns/net")), []
        for process in self.app.processes():
            with suppress(OSError):
                found += [process] * (os.readlink(f"/proc/{process.pid}/ns/net") == space)
        return found

    @contextmanager
    def changed(self, host, do, undo):
        self.cluster.call(*self.cluster.on(host, "sh", "-ec", do))
        try:
            yield
        finally:
            self.cluster.call(*self.cluster.on(host, "sh", "-ec", undo))


def job_ids(started):
    return re.findall(r"submitted job (\d+)", started.wait_for("submitted job").out)


def seen(app):
    """What each rank has recorded under `PROBE`, in the order of the ranks, all of which must be there."""
    ranks = sorted(toy.recorded(app.cwd, "seen"), key=lambda rank: rank["rank"])
    (layout,) = {rank["layout"] for rank in ranks}
    nodes, devices = map(int, layout.split("x"))
    assert [rank["rank"] for rank in ranks] == list(range(nodes * devices))
    return ranks


def gpus_used(app):
    """The GPU of each rank, as in "node1:0 node1:1"."""
    return " ".join(f"{rank['host']}:{rank['visible'][rank['index']]}" for rank in seen(app))


def without(app, bed, *programs):
    """A PATH that lacks these of Slurm's programs, like a container's."""
    folder = app.cwd.parent / "bin"
    folder.mkdir()
    for name in {"bash", "env", "date", "srun", "scontrol"} - set(programs):
        (folder / name).symlink_to(shutil.which(name, path=bed.env["PATH"]))
    return folder
