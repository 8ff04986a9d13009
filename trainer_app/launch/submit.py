"""The function that submitit runs in each task of a submitted job.

submitit pickles `_task` by its module and name, and a job may wait in the queue, or be requeued,
across an upgrade. So it stays here under this name, with these arguments. The same holds for
`commands.dispatch.in_queue`, which it gets as `work`.
"""

import atexit
import os
import signal
from collections.abc import Callable
from typing import Any

import submitit
from submitit.local.local import LOCAL_REQUEUE_RETURN_CODE

from trainer_app.config import secrets
from trainer_app.protocol import signals
from trainer_app.protocol.outcome import Outcome

Work = Callable[[dict[str, Any]], Outcome]


def _task(work: Work, job: dict[str, Any], gpus: str | None) -> Outcome:
    """Returns `work(job)`. `gpus` is the submitting process's CUDA_VISIBLE_DEVICES."""
    job_environment = submitit.JobEnvironment()
    job_environment.paths.result_pickle.unlink(missing_ok=True)  # from before a requeue
    is_local = job_environment.cluster == "local"
    if is_local:
        _restore_visible_gpus(gpus)

    for number in signal.SIGCONT, signal.SIGTERM:  # submitit only logs these
        signal.signal(number, signal.SIG_DFL)
    with signals.handled(lambda _: None, signals.REQUEUE):
        outcome = work(job)
    # The outcome has yet to be stored, and on a signal submitit would requeue a second time.
    for number in signals.STOP:
        signal.signal(number, signal.SIG_IGN)
    outcome.error = secrets.mask(outcome.error)  # submitit stores it

    if job_environment.global_rank == 0:
        status = outcome.exit_status
        if is_local and outcome.signal in signals.REQUEUE:
            status = LOCAL_REQUEUE_RETURN_CODE
        # Once submitit has stored the outcome, the scheduler is to see the status too.
        atexit.register(os._exit, status)
    return outcome


def _restore_visible_gpus(gpus: str | None) -> None:
    """Undoes submitit's local executor, which hides the GPUs."""
    if gpus is None:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus


run_task = _task
