"""Under trainer.strategy=fsdp the model starts as on one process, and no rank holds all of it."""

import sys

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from hydra.utils import instantiate

from tests import oracle, pretend
from tests.project import started, toy
from trainer_app.data.order import Shuffled

slow = pytest.mark.slow
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
SIZE, BATCH = 24, 12


def command(model, layout, *more, epochs=1, val=0, strategy="fsdp", **options):
    run = oracle.arguments(SIZE, BATCH, epochs, val, model=f"started.{model}", **options)
    run += [*oracle.layout(layout.removesuffix("n")), f"trainer.strategy={strategy}"]
    return [*run, *["trainer.shard_within=node"] * layout.endswith("n"), *more]


def saved(app, name):
    return [torch.load(path) for path in sorted(app.cwd.glob(f"{name}.*.pt"))]


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


@pytest.mark.parametrize("layout", ["3", pytest.param("2x2n", marks=slow)])
def test_every_rank_starts_from_what_one_process_builds(app, layout):
    torch.save(started.stack(started.WIDTH, 1)[1].state_dict(), app.cwd / "block.pt")
    torch.manual_seed(0)
    alone = started.Habits(app.cwd / "block.pt")
    torch.manual_seed(0)
    alone.setup("fit")
    alone.configure_model()
    wanted = alone.everything()

    app.train(*command("Habits", layout, "trainer.precision=32-true"), env={"OMP_NUM_THREADS": 1})
    of_ranks = saved(app, "start")
    assert len(of_ranks) > 2
    for tensors in of_ranks:
        torch.testing.assert_close(tensors, wanted, rtol=0, atol=0)


@slow
def test_where_ranks_build_other_values_those_of_rank_0_count(app):
    app.train(*command("Unseeded", "3"))
    generator = np.random.default_rng(0)
    weight = torch.from_numpy(generator.normal(0, 0.02, (started.WIDTH, started.WIDTH))).float().double()
    flags = torch.from_numpy(generator.random((9, 5)) > 0.5).T
    assert [each["net.1.0.weight"].equal(weight) and each["flags"].equal(flags) for each in saved(app, "start")] == [
        True
    ] * 3


@slow
@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ("hook", "net.1.0.weight has a hook from register_post_accumulate_grad_hook"),
        ("view", "model.transposed is a view of net.1.0.weight"),
        ("alias", "net.2.0.weight and net.1.0.weight are two parameters in the same memory"),
        ("meta", "net.0.weight is on the meta device"),
        ("copy", "model.copies[0].0.bias is missing on rank 0 or on rank 1"),
    ],
)
def test_what_would_go_wrong_in_silence_is_refused(app, flaw, words):
    assert words in app.refused(*command("Flawed", "2", "trainer.precision=32-true", flaw=flaw))


@slow
def test_a_parameter_that_is_kept_out_of_reach_fails_by_name(app):
    failed = app.run(*command("Flawed", "2", flaw="global"), expect=1)
    assert "your code uses net.1.0.weight as it was before it was sharded" in failed.text


@slow
@needs_linux
def test_no_rank_holds_the_whole_model_or_its_average(app):
    """The model has 160 MB, and so have its file and its average. In bfloat16, a rank's shards of both have 60."""
    torch.save(started.stack(1024, 40).state_dict(), app.cwd / "large.pt")
    more = ["trainer.precision=bf16-true", "trainer.max_steps=1", "+trainer.enable_checkpointing=false"]
    more.append("+callbacks.average._target_=pytorch_lightning.callbacks.EMAWeightAveraging")
    app.train(*command("Large", "4", *more, depth=40, loads=True))
    peaks = [float(path.read_text()) for path in app.cwd.glob("peak.*")]
    assert len(peaks) == 4
    assert max(peaks) < 120


@slow
@needs_linux
def test_under_a_memory_cap_a_model_trains_with_fsdp_and_not_with_ddp(app):
    """With gradients and Adam's moments, the model has 4 × 200 MB."""
    more = ["trainer.precision=32-true", "trainer.max_steps=2"]
    assert app.train(*command("Large", "4", *more, depth=50, cap=700)).result["status"] == "finished"
    failed = app.run(*command("Large", "4", *more, strategy="ddp", depth=50, cap=700), "run_dir=ddp", expect=1)
    assert "trainer.strategy=fsdp" in failed.text


CALLBACKS = {
    "ema": {"_target_": "pytorch_lightning.callbacks.EMAWeightAveraging", "decay": 0.8},
    "mean": {"_target_": "pytorch_lightning.callbacks.WeightAveraging"},
    "swa": {"_target_": "pytorch_lightning.callbacks.StochasticWeightAveraging", "swa_lrs": 0.1, "swa_epoch_start": 2},
    "torch": {"_target_": "started.Averaged"},
    "shadows": {"_target_": "started.Shadows"},
    "unpickled": {"_target_": "started.Unpickled"},
}


def under_stock_lightning(folder, names, epochs, anchored):
    class Order(torch.utils.data.Sampler):
        def __iter__(self):
            return iter(Shuffled(SIZE, 0, trainer.current_epoch)[:])

        def __len__(self):
            return SIZE

    nodes = [
        CALLBACKS[name] | {"_target_": CALLBACKS[name]["_target_"].replace("started.", "tests.project.started.")}
        for name in names
    ]
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = pl.Trainer(
        accelerator="cpu", precision="64-true", max_epochs=epochs, callbacks=list(map(instantiate, nodes)), **quiet
    )
    torch.manual_seed(0)
    module = started.Small(anchored)
    loader = torch.utils.data.DataLoader
    module.folder = folder
    trainer.fit(module, loader(toy.Points(SIZE), BATCH, sampler=Order()), loader(toy.Points(7), 7))
    return torch.load(folder / "end.0.pt"), trainer.callback_metrics["val/loss"].item()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("names", "layout", "on_device"),
    [
        (["ema", "torch", "shadows", "unpickled"], "3", False),
        pytest.param(["mean"], "2x2n", False, marks=slow),
        pytest.param(["swa"], "2", False, marks=slow),
        pytest.param(["ema", "torch", "shadows"], "2", True, marks=[slow, pretend.needed]),
        pytest.param(["swa"], "2", True, marks=[slow, pretend.needed]),
    ],
)
def test_averaged_weights_are_those_of_stock_lightning(app, tmp_path, names, layout, on_device):
    anchored = not on_device  # under stock Lightning, the module's plain tensors would stay on the CPU
    wanted, val_loss = under_stock_lightning(tmp_path, names, 4, anchored)
    callbacks = [f"+callbacks.{name}.{key}={value}" for name in names for key, value in CALLBACKS[name].items()]
    machine = pretend.machine(app) if on_device else app
    run = machine.train(*command("Small", layout, *callbacks, epochs=4, val=7, anchored=anchored))
    torch.testing.assert_close(saved(app, "end")[-1], wanted, rtol=0, atol=1e-9)
    if names != ["swa"]:  # whose final weights are scored here, and not by Lightning
        assert run.curve("val/loss")[8] == pytest.approx(val_loss, abs=1e-6)  # Lightning logs in float32
