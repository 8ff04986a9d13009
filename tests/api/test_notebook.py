"""trainer_app.run in a real Jupyter kernel."""

import json
from contextlib import contextmanager

import pytest
import torch
from jupyter_client.manager import KernelManager

from tests.harness import until
from tests.oracle import Plain

CLASSES = """
import json, os, time
from dataclasses import dataclass
import lightning as L, torch, toy, trainer_app

torch.set_num_threads(2)
torch.ones(600, 600) @ torch.ones(600, 600)
forks = []
os.register_at_fork(before=lambda: forks.append(1))
pause = 0

@dataclass
class Batch:
    parts: list

class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = toy.network()

    def training_step(self, batch, batch_idx):
        print(f"step {self.global_step} in process {os.getpid()}.")
        time.sleep(pause)
        return toy.mean_loss(self.net, batch.parts)

    def configure_optimizers(self):
        return toy.optimizer(self.net)[0]

class Data(L.LightningDataModule):
    def train_dataloader(self):
        collate = lambda samples: Batch(torch.utils.data.default_collate(samples))
        return torch.utils.data.DataLoader(toy.Points(), 12, shuffle=True, collate_fn=collate)

def train(*overrides):
    model = Net()
    fixed = "data.global_batch_size=12", "trainer.max_epochs=2", "trainer.precision=64-true"
    result = trainer_app.run(*fixed, *overrides, model=model, data=Data())
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    print(json.dumps({"status": result.status, "weights": weights, "pid": os.getpid(), "forks": forks}))
"""


class Notebook:
    def __init__(self, manager, client):
        self._manager, self._client = manager, client

    def cell(self, code, interrupt_at=None):
        """Returns what the cell has shown."""
        shown = []

        def take(message):
            nonlocal interrupt_at
            content = message["content"]
            shown.append(content.get("text") or "\n".join(content.get("traceback", [])))
            if interrupt_at and interrupt_at in "".join(shown):
                interrupt_at = None
                self._manager.interrupt_kernel()

        reply = self._client.execute_interactive(code, timeout=150, output_hook=take)
        assert reply["content"]["status"] == "ok", "".join(shown)
        return "".join(shown)

    def train(self, *overrides, **options):
        shown = self.cell(f"train(*{overrides})", **options)
        return shown, json.loads(shown.splitlines()[-1])


@contextmanager
def notebook(app):
    manager = KernelManager(ip="127.0.0.1", connection_file=str(app.cwd.parent / "kernel.json"))
    manager.start_kernel(cwd=app.cwd, env=app.env(IPYTHONDIR=app.cwd.parent / "ipython"))
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(60)
        opened = Notebook(manager, client)
        opened.cell(CLASSES)
        yield opened
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def gap(report):
    return (torch.tensor(report["weights"], dtype=torch.float64) - Plain().weights).abs().max().item()


@pytest.mark.slow
def test_one_and_two_ranks_give_the_plain_loops_weights(app):
    with notebook(app) as opened:
        for devices in 1, 2:
            shown, report = opened.train(f"trainer.devices={devices}")
            assert gap(report) < 1e-9
            assert "finished at step 10" in shown and "step 9 in process" in shown
            assert (f"in process {report['pid']}." in shown) == (devices == 1)
            assert not report["forks"]
        until(lambda: len(app.processes()) == 1, what="only the kernel being left")


@pytest.mark.slow
def test_the_stop_button_saves_and_another_layout_goes_on(app):
    with notebook(app) as opened:
        opened.cell("pause = 0.4")
        for devices, step in (2, 1), (1, 5):
            shown, report = opened.train("run_dir=run", f"trainer.devices={devices}", interrupt_at=f"step {step} in")
            assert report["status"] == "stopped" and "· saved ·" in shown
        opened.cell("pause = 0")
        _, report = opened.train("run_dir=run", "data.num_workers=1")
        assert gap(report) < 1e-9 and not report["forks"]
