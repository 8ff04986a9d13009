"""Modules that hang in their third step as a link, a GPU or a careless collective would."""

import ctypes
import os
import socket
import threading
import time

import psutil
import torch
import torch.distributed as dist
import toy


def connections():
    return {each.fd for each in psutil.Process().net_connections("tcp") if each.raddr}


class Hanging(toy.Net):
    def training_step(self, batch, batch_idx):
        if self.global_step == 2:
            self.hang()
        return super().training_step(batch, batch_idx)


class AloneInACollective(Hanging):
    def on_train_start(self):
        self.group = dist.new_group()
        dist.all_reduce(torch.ones(1, device=self.device), group=self.group)

    def hang(self):
        if self.global_rank == 0:
            total = torch.ones(3, device=self.device)
            dist.all_reduce(total, group=self.group)
            total.sum().item()


class BehindADeadLink(Hanging):
    """Every rank calls an all-reduce, and what they send goes into sockets that nobody reads."""

    def on_train_start(self):
        before = connections()
        self.group = dist.new_group(backend="gloo")
        dist.barrier(self.group)
        self.links = connections() - before

    def hang(self):
        self.kept_open = [socket.socketpair(), *map(os.dup, self.links)]
        for link in self.links:
            os.dup2(self.kept_open[0][0].fileno(), link)
        dist.barrier()
        dist.all_reduce(torch.ones(3), group=self.group)


class WithNcclsReport(Hanging):
    """Stands in for NCCL: it logs through C's stdout, and serves a report at NCCL_RAS_ADDR."""

    def hang(self):
        ctypes.CDLL(None).puts(b"NCCL WARN planted")
        host, port = os.environ["NCCL_RAS_ADDR"].split(":")
        threading.Thread(target=self.serve, args=[socket.create_server((host, int(port)))]).start()
        time.sleep(1000)

    def serve(self, server):
        with server.accept()[0] as client:
            client.sendall(b"the answer to " + client.recv(100))


class Reducing(toy.Net):
    def on_train_start(self):
        self.reduce()

    def reduce(self):
        total = torch.ones(3, device=self.device)
        dist.all_reduce(total)
        return total.sum().item()


class OnAHungGpu(Hanging, Reducing):
    """The last rank's GPU is busy for about a minute, and every host queues an all-reduce behind that."""

    def hang(self):
        if self.global_rank == self.trainer.world_size - 1:
            if self.device.type == "cuda":
                torch.cuda._sleep(10**11)
            else:
                time.sleep(60)
        self.reduce()


class WaitingForASlowValidation(Reducing):
    def validation_step(self, batch, batch_idx):
        time.sleep(6 if self.global_rank == 0 else 0)
        super().validation_step(batch, batch_idx)

    def on_validation_epoch_end(self):
        self.reduce()


class StuckOnRankOne(toy.Net):
    def stick(self, *args):
        if self.global_rank == 1 and self.global_step >= 2:
            time.sleep(1000)


class StuckBeforeForward(StuckOnRankOne):
    def training_step(self, batch, batch_idx):
        self.stick()
        return super().training_step(batch, batch_idx)


class StuckInBackward(StuckOnRankOne):
    def on_train_start(self):
        self.net[2].register_full_backward_hook(self.stick)
