"""The private parts with which loader workers are spawned, and cleaned up after in a Python caller."""

import signal

import psutil
import pytorch_lightning as pl
import torch.distributed as dist
from torch.utils.data import DataLoader

from trainer_app.compat import torch as torch_compat
from trainer_app.compat.lightning_patches import reduce_with_trainer


def persistent_workers_end_and_leave_no_handler():
    with torch_compat.worker_watch_undone():
        iterator = iter(DataLoader([1, 2], num_workers=1, persistent_workers=True, multiprocessing_context="fork"))
        assert psutil.Process().children() and callable(signal.getsignal(signal.SIGCHLD))
        torch_compat.stop_workers(iterator)
    assert not psutil.Process().children() and signal.getsignal(signal.SIGCHLD) == signal.SIG_DFL


def pretended_group_answers():
    torch_compat.pretend_process_group(2, 3)
    assert (dist.get_rank(), dist.get_world_size()) == (2, 3)


def test_persistent_workers_end_and_leave_no_handler(app):
    app.call(persistent_workers_end_and_leave_no_handler).wait()


def test_a_pretended_group_gives_the_rank(app):
    app.call(pretended_group_answers).wait()


def test_a_module_is_rebuilt_with_its_trainer():
    module = pl.LightningModule()
    module.trainer = trainer = pl.Trainer(logger=False)
    make, arguments, state = reduce_with_trainer(module)
    rebuilt = make(*arguments)
    rebuilt.__setstate__(state)
    assert rebuilt.trainer is trainer
