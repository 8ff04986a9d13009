"""What the plan says of launcher.min_nodes: who was lost, and what a further loss would mean."""

from trainer_app.config.schema import Config
from trainer_app.errors import Refused
from trainer_app.phrases import count
from trainer_app.plan import batch as batch_plan
from trainer_app.plan import whole_batches
from trainer_app.plan.lost_nodes import LostNode, added_to
from trainer_app.plan.whole_batches import AnyBatch
from trainer_app.protocol.rank import Place
from trainer_app.runs.folder import RunFolder


def rows(
    config: Config, place: Place, batch: AnyBatch, lost: tuple[LostNode, ...]
) -> list[tuple[str, str]]:
    """Returns the plan's rows, each a label and a text."""
    rows = [("lost", node.describe()) for node in lost]
    min_nodes = config.launcher.min_nodes
    if min_nodes is None:
        return rows
    for nodes in range(place.nodes - 1, min_nodes - 1, -1):
        if not _fits(config, batch, nodes, place.devices):
            accumulation = config.trainer.accumulate_grad_batches
            text = (
                f"despite launcher.min_nodes={min_nodes}, the job would end on "
                f"{count(nodes, 'node')}: trainer.accumulate_grad_batches={accumulation} "
                "does not give this batch there. Set it to auto."
            )
            return [*rows, ("limit", text)]
    return rows


def all_lost(folder: RunFolder, lost: tuple[LostNode, ...]) -> list[LostNode]:
    """Returns the nodes that the run has lost: those in its plan.json, and these."""
    return [LostNode.from_json(entry) for entry in added_to(folder.read("plan"), lost)]


def _fits(config: Config, batch: AnyBatch, nodes: int, devices: int) -> bool:
    """Returns whether the run could resume on so many nodes, as far as arithmetic tells."""
    try:
        if batch.size is None:
            whole_batches.decide(config, nodes, devices, saved=batch.microbatches)
        else:
            batch_plan.decide(config, nodes, devices, saved=batch.size, loader=batch.micro)
    except Refused:
        return False
    return True
