"""The judge for tests/project/sharded.py: one process, float64, whole batches, plain PyTorch."""

import torch

from tests import oracle
from tests.project import sharded, toy
from trainer_app.data.order import Shuffled

SIZE, BATCH, VAL, CLIP = 29, 13, 7, 0.1


def arguments(layout, network="Everything", model="Net", tokens=1, clip=CLIP, epochs=2, **options):
    """A layout that ends in 'n', such as 2x2n, shards within each node."""
    run = oracle.arguments(SIZE, BATCH, epochs, VAL, tokens, model=f"sharded.{model}", network=network, **options)
    run += [*oracle.layout(layout.removesuffix("n")), "trainer.strategy=fsdp"]
    run += ["trainer.shard_within=node"] * layout.endswith("n")
    return run + [f"trainer.gradient_clip_val={clip}"] * bool(clip)


class Plain:
    def __init__(self, network="Everything", tokens=1, clip=CLIP, epochs=2, optimizer="AdamW", skips=False):
        data, held_out = toy.Points(SIZE, tokens), toy.Points(VAL, tokens)
        torch.manual_seed(0)
        self.net = net = getattr(sharded, network)().double()
        made = sharded.optimizer_for(net.parameters(), optimizer)
        net.start()
        self.losses, self.val_losses, self.norms = [], [], []
        for epoch in range(epochs):
            order = Shuffled(SIZE, 0, epoch)[:]
            for start in range(0, SIZE, BATCH):
                indices = [i for i in order[start : start + BATCH] if not (skips and sharded.is_skipped(i))]
                loss = sharded.loss_of(net, oracle.whole(data, indices))
                made.zero_grad()
                loss.backward()
                self.norms.append(torch.nn.utils.clip_grad_norm_(net.parameters(), clip or torch.inf).item())
                made.step()
                net.after_update()
                self.losses.append(loss.item())
            with torch.no_grad():
                self.val_losses.append(sharded.loss_of(net.eval(), oracle.whole(held_out, range(VAL))).item())
            net.train()

    def gap(self, run):
        """The largest difference in the weights and the validation losses."""
        got, wanted = torch.load(run.path / "whole.pt"), self.net.state_dict()
        assert got.keys() == wanted.keys()
        gaps = [(got[name].double() - wanted[name]).abs().max().item() for name in wanted]
        scores = zip(run.curve("val/loss").values(), self.val_losses, strict=True)
        return torch.tensor(gaps + [abs(ours - plain) for ours, plain in scores]).max().item()
