"""A value that no machine could serve is refused before it is tried."""

import pytest

from tests.harness import COMMAND
from tests.oracle import Plain, arguments
from trainer_app.errors import Refused
from trainer_app.launch import capacity

BILLION = 10**9
BARE = [each for each in arguments(batch=None, val=None, epochs=1) if "_dataset" not in each]


def data(split, target):
    return f"+data.{split}_dataset._target_={target}"


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("trainer.num_nodes=10000 launcher=local", "would start 10,000 ranks on one machine, and the limit is 256"),
        ("trainer.num_nodes=100 trainer.devices=8 launcher=local", "Or use real nodes"),
        ("trainer.devices=1024", "trainer.devices=1024 would start 1,024 ranks"),
        ("trainer.devices=1024 command=doctor", "would start 1,024 ranks"),
    ],
)
def test_too_many_ranks_are_refused_and_can_still_be_planned(app, more, words):
    command = [*arguments(batch=100_000), *more.split()]
    assert words in app.refused(*command)
    app.run(*command, "command=plan")


@pytest.mark.slow
def test_ranks_are_bounded_by_open_files(app):
    def start(files):
        return app.shell(
            "bash", "-c", f'ulimit -n {files}; exec "$@"', "-", *COMMAND, *arguments(), "trainer.devices=8"
        )

    assert "takes 109 open files where 108 are allowed" in start(108).wait(2).err
    assert not list(app.cwd.iterdir())
    start(109).wait()


def test_ranks_are_bounded_by_a_containers_memory(monkeypatch, tmp_path):
    (tmp_path / "memory.max").write_text(f"{2**30}\n")
    monkeypatch.setattr(capacity, "_CGROUP_LIMITS", [tmp_path / "memory.max"])
    capacity.check_here(4, 8)
    with pytest.raises(Refused, match="1.0 GB of memory hold at most 32"):
        capacity.check_here(5, 8)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ([data("train", "edges.Unending"), f"data.global_batch_size={BILLION}"], "Lower data.global_batch_size"),
        ([data("train", "sources.Endless"), f"data.global_batch_size={BILLION}"], "the limit is 10,000,000"),
        (
            [data("train", "sources.Endless"), "data.global_batch_size=2000000", "data.per_device_batch_size=1"],
            "2,000,000 microbatches on each rank",
        ),
    ],
)
def test_a_huge_step_is_refused(app, more, words):
    assert words in app.refused(*BARE, *more)


@pytest.mark.parametrize("target", ["edges.Unending", "sources.Endless"])
def test_a_huge_evaluation_batch_is_refused(app, target):
    command = [*arguments(val=None), data("val", target), f"data.eval_batch_size={BILLION}"]
    assert "Lower data.eval_batch_size" in app.refused(*command)


@pytest.mark.parametrize("more", [[], [f"trainer.accumulate_grad_batches={BILLION}"]])
def test_a_huge_batch_of_a_small_data_set_trains(app, more):
    assert Plain(batch=50).gap(app.train(*arguments(batch=BILLION), *more)) < 1e-9


def test_a_huge_batch_of_an_iterable_with_a_length_trains(app):
    sets = [data("train", "edges.SizedStream"), data("val", "edges.SizedStream")]
    run = app.train(*BARE, *sets, f"data.global_batch_size={BILLION}")
    assert run.result["samples_seen"] == 50


def test_a_huge_batch_on_a_small_set_does_not_become_the_evaluation_batch(app):
    stream = "+data.val_dataset={_target_:flawed.Stream,size:7,tokens:1,least:1}"
    assert app.train(*arguments(batch=10**9, val=None), stream).result["global_step"] == 2
