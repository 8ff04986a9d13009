"""`encode_step` and `loss_step` give the loss of one process that holds the whole batch."""

import pytest
import torch

from tests.oracle import layout
from tests.real_ddp import cut, seed
from tests.stock import find, gap, ours, task

G = "data.global_batch_size=27"  # of 56 samples, so an epoch's last step has two


def whole_batch(name, parts=1):
    """A plain loop that encodes each part under its seed, and keeps the buffers of the first."""
    module = find(name)()
    rows, optimizer = find("Rows")(56), module.configure_optimizers()
    losses = {}
    for start in [0, 27, 54] * 2:
        step = len(losses) + 1
        at_start = {name: buffer.clone() for name, buffer in module.named_buffers()}
        features, kept = [], None
        for number, indices in enumerate(cut(list(range(start, min(start + 27, 56))), 27, parts)):
            seed("step", step, number)
            buffers = {name: buffer.clone() for name, buffer in at_start.items()}
            for path, buffer in buffers.items():
                owner, _, attribute = path.rpartition(".")
                setattr(module.get_submodule(owner), attribute, buffer)
            features.append(module.encode(rows[indices]))
            kept = kept or buffers
        loss = module.contrast(*map(torch.cat, zip(*features, strict=True)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        module.load_state_dict(kept, strict=False)
        losses[step] = loss.item()
    values = torch.cat([value.flatten().double() for value in module.state_dict().values()])
    return {"step": 6, "values": values.tolist(), "losses": losses}


@pytest.mark.parametrize(
    ("name", "how"),
    [
        *[("Contrastive", layout(ranks)) for ranks in ("1", "1a4", "3", "2x2a3")],
        ("Contrastive", [*layout("2a2"), "trainer.find_unused_parameters=true"]),
        ("EncodesInPlace", layout("1a3")),
        ("ContrastiveStream", layout("2a2")),
        ("ContrastiveInLittleMemory", layout("2")),
    ],
)
def test_any_layout_has_the_gradient_of_the_whole_batch(app, name, how):
    expected = whole_batch("stochastic.Towers")
    run = ours(app, f"stochastic.{name}", G, "trainer.log_every_n_steps=1", *how)
    assert max(gap(expected, end) for end in run.ends) < 1e-9
    assert run.curve("train/loss") == pytest.approx(expected["losses"], abs=1e-9)
    assert list(run.curve("train/rows").values()) == [27, 27, 2] * 2


@pytest.mark.parametrize("ranks", ["1", "4"])
def test_with_k_dropout_and_batchnorm_are_the_same_too(app, ranks):
    name = "stochastic.ContrastiveWithDropout"
    run = ours(app, name, G, "data.microbatches_per_step=6", *layout(ranks))
    assert max(gap(whole_batch(name, parts=6), end) for end in run.ends) < 1e-9


def test_what_loss_step_does_to_buffers_and_metrics_happens_once_and_last(app):
    [alone] = ours(app, "stochastic.Centered", G, into="alone").ends
    run = ours(app, "stochastic.Centered", G, *layout("2a3"))
    assert max(gap(alone, end) for end in run.ends) < 1e-9
    assert [end["scores"] for end in run.ends] == [[56], [56]]


def test_batchnorm_counts_each_microbatch_once(app):
    run = ours(app, "stochastic.ContrastiveWithDropout", G, *layout("1a3"))
    assert run.checkpoint()["state_dict"]["first.2.num_batches_tracked"] == 2 * (3 + 3 + 1)


# The default scale would overflow at first, and skip those steps.
SCALER = "{_target_:torch.amp.GradScaler,device:cpu,init_scale:128.0}"
FLOAT16 = f"{{_target_:pytorch_lightning.plugins.MixedPrecision,precision:16-mixed,device:cpu,scaler:{SCALER}}}"


@pytest.mark.parametrize(
    "precision",
    ["trainer.precision=bf16-mixed", "trainer.precision=32-true", f"+trainer.plugins=[{FLOAT16}]"],
    ids=["bfloat16", "float32", "float16"],
)
def test_it_learns_in_other_precisions(app, precision):
    how = [*layout("2a2"), precision, "trainer.log_every_n_steps=1"]
    run = ours(app, "stochastic.ContrastiveInFloat32", G, *how)
    assert run.curve("train/loss") == pytest.approx(whole_batch("stochastic.Towers")["losses"], rel=0.03)


@pytest.mark.slow
def test_compiling_keeps_the_gradient_of_the_whole_batch(app):
    env = {"TORCHINDUCTOR_CACHE_DIR": app.cwd / "cache"}
    run = ours(app, "stochastic.Contrastive", G, *layout("2a2"), "trainer.compile=true", env=env)
    assert max(gap(whole_batch("stochastic.Towers"), end) for end in run.ends) < 1e-9


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("EncodesForgetfully", "other features for the same microbatch"),
        ("EncodesRaggedly", "Pool or pad them to one shape"),
        ("EncodesToAScalar", "each with one row for each sample"),
    ],
)
def test_features_that_cannot_be_used_fail_by_name(app, name, words):
    said = ours(app, f"stochastic.{name}", G, *layout("2a2"), expect=1).said
    assert words in said
    assert "Traceback" not in said


def test_half_of_the_pair_is_refused(app):
    assert "only one of encode_step() and loss_step()" in app.refused(*task("stochastic.OnlyEncodes"))
