"""Saved configs and users' code name the recipes by these paths, so each must keep importing."""

import re
from pathlib import Path

import pytest
from hydra.utils import get_object

CONF = Path(__file__).parents[2] / "conf"
RELEASED_NAMES = {
    "batches": "Arguments Unpacker",
    "checks": "check_count check_number check_flag import_extra",
    "classifier": "ImageClassifier",
    "documents": "IGNORED TokenizedPassages pad",
    "files": "locate visible_entries walk",
    "finetune": "Batch CausalLM",
    "gpt": "Batch PROMPT GPT printable",
    "hub": "from_pretrained",
    "images": "EXTENSIONS MAX_TURN MAX_ZOOM MAX_SHIFT Digits ClassFolders read_image distort LabelledImages",
    "optimization": (
        "WARMUP_SHARE FINAL_LR_SHARE WarmupCosine "
        "check_optimization run_length fused_where_possible language_model_optimizers"
    ),
    "passages": "JSON_LINES BLOCK Passage Block cut Passages read_passages",
    "resnet": "Residual ResNet",
    "scores": "loss_weight accuracy",
    "split": "Split",
    "supervised": "Supervised",
    "text": "python_manual FileBytes ByteWindows",
    "transformer": "VOCABULARY Cache Block Transformer",
}
RELEASED_TARGETS = {
    "classifier.ImageClassifier",
    "documents.TokenizedPassages",
    "documents.pad",
    "finetune.CausalLM",
    "gpt.GPT",
    "images.LabelledImages",
    "optimization.WarmupCosine",
    "supervised.Supervised",
    "text.ByteWindows",
}


@pytest.mark.parametrize("module", RELEASED_NAMES)
def test_every_released_name_imports_from_its_module(module):
    for name in RELEASED_NAMES[module].split():
        assert get_object(f"trainer_app.recipes.{module}.{name}") is not None


def test_the_configs_keep_the_released_targets_since_a_resume_refuses_a_changed_one():
    text = "\n".join(file.read_text() for file in CONF.rglob("*.yaml"))
    assert set(re.findall(r"trainer_app\.recipes\.([\w.]+)", text)) >= RELEASED_TARGETS
