"""Maps the seed, and the top-level keys that many training scripts share."""

import re

from trainer_app.config.kinds import integer
from trainer_app.importing import classes
from trainer_app.importing.experiment import Experiment
from trainer_app.importing.parts import Parts, class_of
from trainer_app.importing.sources.source import Source
from trainer_app.importing.tree import dotted

_CHECKPOINT_KEYS = ("ckpt_path", "checkpoint_path", "resume_from_checkpoint")
_SETS_TF32 = r"""(?m)^[^#\n]*(matmul_precision\(['"](high|medium)|matmul\.allow_tf32 = True)"""


def add(experiment: Experiment, source: Source, parts: Parts) -> None:
    """Sets `seed`, `test`, `objective`, `launcher.env` and `trainer.tf32`."""
    tree = source.tree
    if parts.seed:
        if integer(0, 2**64 - 1).accepts(experiment.value(parts.seed)):
            experiment.copy(parts.seed, ("seed",))
        else:
            experiment.leave_out(parts.seed, "every run has a seed, which is 0 unless you set it")

    can_test = "test_step" in classes.methods(class_of(tree, parts.module))
    if tree.get(("test",)) is True and can_test:
        experiment.copy(("test",), ("test",))
    if tree.get(("train",)) is True:
        experiment.account_for(("train",))
    elif tree.get(("train",)) is False:
        experiment.notes.warn("the source has train: false, but the experiment trains.")
    if isinstance(tree.get(("optimized_metric",)), str):
        experiment.copy(("optimized_metric",), ("objective",))
    if tree.has(("hydra_env_set",)):
        experiment.copy(("hydra_env_set",), ("launcher", "env"))

    for name in _CHECKPOINT_KEYS:
        if tree.get((name,), None) and tree.get((name,)) != "???":
            experiment.account_for((name,))
            experiment.notes.warn(
                f"the source continues from its {dotted((name,))}, but the experiment starts "
                "afresh.\nTo start from those weights, add init_from=FILE when you train."
            )
    if source.script and re.search(_SETS_TF32, source.script.text):
        experiment.set(("trainer", "tf32"), True)
        experiment.notes.change(f"trainer.tf32 is true, as {source.script} sets it")
