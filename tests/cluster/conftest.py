import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.cluster.helpers import Bed
from tests.harness import ROOT, until

TESTBED = ROOT / "scripts" / "testbed"
_PROGRAMS = (
    "slurmctld",
    "slurmd",
    "sbatch",
    "munged",
    "sshd",
    "ssh",
    "mpirun",
    "mpiexec.mpich",
    "ip",
    "nft",
    "unshare",
    "nsenter",
)
_PATH = os.environ["PATH"] + ":/usr/sbin:/sbin"


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        before = {"PATH": _PATH}
        script = 'eval "$("$0" env "$1")" && env -0'
        after = subprocess.run(["bash", "-c", script, TESTBED, folder], env=before, capture_output=True, check=True)
        pairs = (entry.split("=", 1) for entry in after.stdout.decode().split("\0") if entry)
        self.env = {name: value for name, value in pairs if name.startswith(("PATH", "SLURM", "OMPI"))}
        hosts = (line.split() for line in (folder / "ctl" / "hosts").read_text().splitlines())
        self.address = {name: address for address, name in hosts}

    def on(self, host, *command):
        return [TESTBED, "exec", self.folder, host, *command]

    def call(self, *command):
        """Runs a short command that must succeed, and returns its output."""
        done = subprocess.run(list(map(str, command)), env=self.env, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
        return done.stdout.strip()

    def queue(self):
        return self.call("squeue", "--noheader", "--format=%i").split()

    def job(self, number):
        """What scontrol knows of a job, such as JobState and Restarts."""
        words = self.call("scontrol", "show", "job", "--oneliner", number).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def clear(self):
        if jobs := self.queue():
            subprocess.run(["scancel", *jobs], env=self.env, timeout=60)
        until(lambda: not self.queue(), 60, "an empty queue", every=0.2)


@pytest.fixture(scope="session")
def cluster():
    """The test bed: Slurm and sshd on `node1`, `node2` and `node3`, and a login host `ctl`. Mark its users `cluster`.

    Each node has 4 fake GPUs. The default partition has `node1` and `node2`, and the partition `wide` has all three.
    Jobs in the partition `low` can be pre-empted.

    `cluster.env` points Slurm, ssh and mpirun at it, `cluster.on(host, *command)` is that command run on a host, and
    `cluster.address[host]` is the host's IP address. Host names resolve only on the hosts, and in ssh.

        app.run("launcher=ssh", "launcher.hosts=[node1,node2]", env=cluster.env)
        app.shell(*cluster.on("node1", "mpirun", "-H", "node1,node2", *COMMAND), env=cluster.env).wait()

    A test that changes a host (nft, ip, `cluster.folder / host / "hosts"`) changes it back.
    """
    missing = [name for name in _PROGRAMS if not shutil.which(name, path=_PATH)] + ["root"] * (os.geteuid() != 0)
    if missing:
        reason = f"the test bed needs {', '.join(missing)}: see scripts/testbed"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    folder = Path(tempfile.mkdtemp(prefix="testbed-", dir="/tmp"))  # short, for the sockets in it
    try:
        subprocess.run([TESTBED, "up", folder], check=True, timeout=120)
        yield Cluster(folder)
    finally:
        subprocess.run([TESTBED, "down", folder], timeout=120)
        shutil.rmtree(folder)


@pytest.fixture
def bed(app, cluster):
    """`app` on the test bed. The queue is emptied afterwards."""
    yield Bed(app, cluster)
    cluster.clear()
