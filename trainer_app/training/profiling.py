"""Builds Lightning's profiler, so that its report goes to the run folder."""

from pathlib import Path

from pytorch_lightning.profilers import AdvancedProfiler, Profiler, PyTorchProfiler, SimpleProfiler

from trainer_app.errors import Refused
from trainer_app.protocol.rank import Rank
from trainer_app.training.instantiate import instantiate

_BY_NAME = {"simple": SimpleProfiler, "advanced": AdvancedProfiler, "pytorch": PyTorchProfiler}


def build_profiler(rank: Rank, folder: Path) -> Profiler | None:
    """Returns the profiler of `trainer.profiler`, if there is one, and says where it writes."""
    setting = rank.config.trainer.extra.get("profiler")
    if not setting:
        return None
    if isinstance(setting, str):
        profiler = _BY_NAME[setting]()
    else:
        profiler = instantiate(setting, "trainer.profiler")
    if not isinstance(profiler, Profiler):
        raise Refused(
            f"trainer.profiler gives a {type(profiler).__name__}, not a Profiler.\n"
            "Give simple, advanced, pytorch, or a subclass of Lightning's Profiler."
        )

    profiler.dirpath = profiler.dirpath or folder / "profiler"
    # Lightning adds the stage and the local rank to the name, which nodes would have in common.
    profiler.filename = profiler.filename or "profile"
    if rank.place.nodes > 1:
        profiler.filename += f"-node-{rank.place.node}"
    rank.show(f"the profiler's report goes to {profiler.dirpath}")
    return profiler
