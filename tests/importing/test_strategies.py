"""Lightning's sharding strategies become `trainer.strategy=fsdp`."""

import json

import pytest

CODE = """
    import pytorch_lightning as pl
    from torch import nn

    class Block(nn.Linear):
        pass

    class Net(pl.LightningModule):
        def train_dataloader(self):
            pass
"""
FSDP = {"strategy": "fsdp"}
HOME = "pytorch_lightning.strategies"
BLOCK = {"_target_": "hydra.utils.get_class", "path": "parts.Block"}


def cli(name, **arguments):
    return {"class_path": f"{HOME}.{name}", "init_args": arguments}


def hydra(policy):
    return {"_target_": f"{HOME}.FSDPStrategy", "auto_wrap_policy": policy}


def wrap(name, **arguments):
    return {"_target_": f"torch.distributed.fsdp.wrap.{name}", **arguments}


@pytest.mark.parametrize(
    ("strategy", "expected", "warning"),
    [
        ("fsdp_cpu_offload", FSDP, "keeps its shards on them"),
        ("deepspeed_stage_3", FSDP, None),
        (cli("DeepSpeedStrategy"), {}, "add trainer.strategy=fsdp"),
        (cli("DeepSpeedStrategy", config="zero.json"), FSDP, "only the stage is taken"),
        (cli("ModelParallelStrategy", tensor_parallel_size=2), FSDP, "without tensor parallelism"),
        (cli("FSDPStrategy", sharding_strategy="NO_SHARD"), {}, None),
        (
            cli("FSDPStrategy", sharding_strategy="HYBRID_SHARD", auto_wrap_policy=["parts.Block", "torch.nn.GRU"]),
            FSDP | {"shard_within": "node", "shard_units": ["Block", "GRU"]},
            None,
        ),
        (hydra(wrap("ModuleWrapPolicy", module_classes=[BLOCK])), FSDP | {"shard_units": ["Block"]}, None),
        (hydra(wrap("size_based_auto_wrap_policy", _partial_=True, min_num_params=9)), FSDP, None),
    ],
)
def test_a_strategy_is_mapped(project, strategy, expected, warning):
    config = {"model": {"class_path": "parts.Net"}, "trainer": {"strategy": strategy}}
    if "_target_" in strategy:
        trainer = {"_target_": "pytorch_lightning.Trainer", "strategy": strategy}
        config = {"model": {"_target_": "parts.Net"}, "trainer": trainer}
    zero = {"zero_optimization": {"stage": 3}}
    project.write({"parts.py": CODE, "configs/fit.yaml": json.dumps(config), "zero.json": json.dumps(zero)})
    imported = project.imported("configs/fit.yaml")
    assert imported.file["trainer"] == expected | {"max_epochs": 1000}
    assert warning in imported.warnings if warning else "strategy" not in imported.warnings
