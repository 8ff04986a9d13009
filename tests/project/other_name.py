"""The toy module, written against `lightning` and not `pytorch_lightning`."""

import lightning as L
import toy
from lightning.pytorch.callbacks import Callback


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = toy.network()

    def training_step(self, batch):
        return toy.mean_loss(self.net, batch)

    def configure_optimizers(self):
        return toy.optimizer(self.net)[0]


class Witness(Callback):
    def on_train_end(self, trainer, module):
        toy.record("witness", isinstance(trainer, L.Trainer))
