"""Modules over the loaders and transforms of other libraries. See habits.py."""

import torch
from habits import Plain, Rows, X, Y
from torch.utils.data import DataLoader

NODE_BUDGET = 20


class Graphs(Plain):
    """Writes the graphs and the nodes of each batch to a file."""

    trainer_arguments = {"max_epochs": 1}

    def train_dataloader(self):
        from torch_geometric import data, loader

        graphs = [data.Data(x=X[: 2 + number % 9], y=Y[: 2 + number % 9], number=number) for number in range(40)]
        sampler = loader.DynamicBatchSampler(graphs, max_num=NODE_BUDGET, shuffle=True)
        return loader.DataLoader(graphs, batch_sampler=sampler)

    def loss(self, batch):
        with open(f"batches.{self.global_rank}", "a") as file:
            print(batch.num_nodes, *batch.number.tolist(), file=file)
        return super().loss((batch.x, batch.y))


class Scans(Rows):
    def __init__(self):
        from monai import transforms

        super().__init__()
        self.transform = transforms.Compose([transforms.RandGaussianNoise(prob=0.8), transforms.RandFlip(prob=0.5)])

    def __getitem__(self, index):
        return torch.tensor(self.transform(X[index][None])[0].tolist()), Y[index]


class Augmented(Plain):
    def train_dataloader(self):
        return DataLoader(Scans(), batch_size=8)
