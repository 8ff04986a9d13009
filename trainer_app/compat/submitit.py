"""The private parts of submitit. They are imported late, since few commands need them."""

import shlex
import sys
from typing import Any

_TASK_MODULE = "submitit.core._submit"  # what each task of a job runs


def expand_hosts(nodelist: str) -> list[str]:
    """Returns the host names in a Slurm node list such as `gpu[01-02],cpu7`.

    submitit's public function reads only the allocation's list, and not a step's.
    """
    from submitit.slurm.slurm import _parse_node_list

    return _parse_node_list(nodelist)


def sbatch_script(folder: str, parameters: dict[str, Any]) -> str:
    """Returns the script that submitit would submit for a job with this log folder.

    Its public executor needs Slurm to be installed, and makes folders.
    """
    from submitit.slurm.slurm import _make_sbatch_string

    command = shlex.join([sys.executable, "-u", "-m", _TASK_MODULE, folder])
    return _make_sbatch_string(command, folder, **parameters)
