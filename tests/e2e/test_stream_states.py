"""An iterable with `state_dict` and `load_state_dict` resumes from its state, bit for bit."""

import pytest

from tests.oracle import arguments, layout

FROM_STATE = "goes on from its own state"


def task(key, node, **options):
    rest = [each for each in arguments(val=None, **options) if "_dataset" not in each]
    return [*rest, f"+data.{key}={{_target_:placed.{node}}}", "trainer.log_every_n_steps=50"]


def stop(app, step, *command):
    """Stops the run in the step after that one, and returns what it said."""
    return said(app.train(*command, env={"TOY_FAULT": f"SIGTERM:{step}:0"}, expect=143))


def said(run):
    return " ".join(run.said.split())


@pytest.mark.slow
def test_a_stream_100000_samples_deep_reads_fewer_than_1000_again(app):
    command = task("train_dataset", "Counting,size:101000", batch=250, epochs=1, model="placed.Line")
    stop(app, 399, *command)
    assert app["run"].result["samples_seen"] == 100_000
    run = app.train(*command, env={"PLACED_READS": "reads"})
    samples_left = 1000
    assert (app.cwd / "reads").stat().st_size - samples_left < 1000
    assert FROM_STATE in said(run)
    assert run.weights.equal(app.train(*command, into="whole").weights)


def test_a_loader_with_a_state_resumes_again_and_again(app):
    """Its attributes are restored too, and with them the state that an earlier resume has loaded."""
    command = task("module", "Data,kind:Batches", batch=None)
    assert "A resume goes on from its state_dict()" in stop(app, 18, *command)
    assert FROM_STATE in stop(app, 38, *command)
    run = app.train(*command)
    assert FROM_STATE in said(run) and "not restored" not in said(run)
    assert run.weights.equal(app.train(*command, into="whole").weights)


@pytest.mark.slow
def test_the_workers_of_each_rank_resume_whole_batches_from_a_sharded_checkpoint(app):
    command = [*task("module", "Data,workers:2,by_rank:true", batch=None, epochs=1), "data.rebatch=false"]
    command += [*layout("2"), "trainer.strategy=fsdp"]
    stop(app, 30, *command)
    run = app.train(*command)
    assert FROM_STATE in said(run)
    assert run.weights.equal(app.train(*command, into="whole").weights)


@pytest.mark.slow
def test_another_number_of_ranks_uses_the_state_unless_the_stream_shards_itself(app):
    command = task("module", "Data,kind:HoldsGenerators", batch=20, epochs=1)
    stop(app, 20, *command, *layout("2"))
    run = app.train(*command)
    assert FROM_STATE in said(run)
    assert (run.weights - app.train(*command, into="whole").weights).abs().max() < 1e-9

    command = task("module", "Data,by_rank:true", batch=20, epochs=1)
    app.train(*command, *layout("2"), "trainer.max_steps=20", into="sharded")
    assert "since its state is that of another number of ranks" in said(app.train(*command, into="sharded"))


@pytest.mark.slow
def test_hugging_faces_stream_resumes_on_two_ranks_with_workers(app):
    command = [*task("train_dataset", "hugging_face", batch=50, epochs=1), "data.collate_fn=sources.from_rows"]
    command += [*layout("2"), "data.num_workers=2"]
    stop(app, 20, *command)
    run = app.train(*command)
    assert FROM_STATE in said(run)
    assert run.weights.equal(app.train(*command, into="whole").weights)
