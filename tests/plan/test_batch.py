import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer_app.config.parse import parse
from trainer_app.errors import Refused
from trainer_app.plan.batch import Batch, ceil_div, decide

QUICK = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def config(size="auto", most="auto", times="auto", module=False, fallback=None, k="auto"):
    data = {"module" if module else "train_dataset": {"_target_": "x"}, "fallback": {"global_batch_size": fallback}}
    data |= {"global_batch_size": size, "per_device_batch_size": most, "microbatches_per_step": k}
    return parse({"model": {"_target_": "x"}, "data": data, "trainer": {"accumulate_grad_batches": times}})


@pytest.mark.parametrize(
    ("stated", "known", "wanted"),
    [
        ({"size": 512, "most": 8}, {}, (512, 4, 7)),
        ({"size": 512, "times": 2}, {}, (512, 2, 13)),
        ({"size": 512}, {}, (512, 1, 26)),
        ({"size": 512}, {"fitted": 10}, (512, 3, 9)),
        ({"most": 8, "times": 3}, {}, (480, 3, 8)),
        ({"most": 8}, {}, (160, 1, 8)),
        ({"most": 8}, {"saved": 512}, (512, 4, 7)),
        ({"most": 8}, {"planned_ranks": 23}, (184, 2, 5)),
        ({"most": 8}, {"planned_ranks": 23, "saved": 512}, (512, 4, 7)),
        ({"module": True}, {"loader": 3, "planned_ranks": 23}, (69, 2, 2)),
        ({"size": 512, "most": 8, "times": 4}, {}, (512, 4, 7)),
        ({"fallback": 64}, {}, (64, 1, 4)),
        ({"module": True}, {"loader": 3}, (60, 1, 3)),
        ({"k": 50, "size": 512}, {"fitted": 2}, (512, 3, 11)),
        ({"k": 50, "size": 512, "most": 11, "times": 3}, {}, (512, 3, 11)),
        ({"k": 50, "most": 8}, {}, (400, 3, 8)),
        ({"k": 32, "fallback": 64}, {}, (64, 2, 2)),
        ({"k": 40, "module": True}, {"loader": 3}, (120, 2, 3)),
        ({"k": 40, "module": True}, {"loader": 3, "saved": 80}, (80, 2, 2)),
    ],
)
def test_the_table_on_20_ranks(stated, known, wanted):
    batch = decide(config(**stated), 5, 4, **known)
    assert (batch.size, batch.accumulation, batch.micro) == wanted
    assert batch.follows_layout == (wanted[0] in (480, 160, 60))


@pytest.mark.parametrize(
    ("stated", "words"),
    [
        ({"size": 19}, r"=19 is smaller than the 20 ranks \(4 devices × 5 nodes\)"),
        (
            {"size": 512, "most": 8, "times": 2},
            "accumulate_grad_batches=4 .*per_device_batch_size=13.*global_batch_size=320",
        ),
        ({}, "data.global_batch_size"),
        ({"k": 19, "size": 512}, r"per_step=19 is fewer than the 20 ranks .*\nUse at most 19 ranks"),
        ({"k": 19, "module": True}, "per_step=19 is fewer than the 20 ranks"),
        ({"k": 65, "size": 64}, r"per_step=65 is more than the 64 samples.*\nLower it to at most 64"),
        ({"k": 40, "size": 512, "times": 3}, r"takes 2 on each.* is 3.\nSet trainer.accumulate_grad_batches=2"),
        ({"k": 40, "size": 512, "most": 8}, r"microbatches of 13.*\n.*size=13 .*global_batch_size=320"),
    ],
)
def test_what_cannot_be_met(stated, words):
    with pytest.raises(Refused, match=words):
        decide(config(**stated), 5, 4)


@QUICK
@given(st.integers(1, 4096), st.integers(0, 20_000), st.integers(1, 300))
def test_the_accumulation_is_the_least_that_respects_the_device(world, more, most):
    batch = decide(config(size=world + more, most=most), world, 1)
    assert batch.size == world + more
    assert batch.micro <= most
    assert world * most * (batch.accumulation - 1) < batch.size


@QUICK
@given(st.sampled_from([1, 2, 3, 20, 4096]) | st.integers(1, 4096), st.integers(0, 9000), st.integers(1, 5), st.data())
def test_a_step_is_cut_into_each_position_once(world, more, times, data):
    batch = Batch(world + more, world, times)
    samples = data.draw(st.just(batch.size) | st.integers(1, batch.size))
    cuts = [batch.cut(samples, rank) for rank in range(world)]
    sizes = [len(part) for cut in cuts for part in cut if part]
    assert sorted(position for cut in cuts for part in cut for position in part) == list(range(samples))
    assert len({len(cut) for cut in cuts}) == 1
    assert len(cuts[0]) <= times
    assert max(sizes) <= min(batch.micro, min(sizes) + 1)
    assert samples == batch.size or len(sizes) == ceil_div(samples, batch.micro)
    assert all(list(map(bool, cut)) == sorted(map(bool, cut), reverse=True) for cut in cuts)  # fillers come last


@QUICK
@given(st.integers(1, 12), st.integers(0, 12), st.integers(0, 100), st.data())
def test_fixed_microbatches_are_cut_alike_for_any_ranks(world, more_parts, more_samples, data):
    parts = world + more_parts
    size = parts + more_samples
    samples = data.draw(st.integers(1, size))
    alone = decide(config(size=size, k=parts), 1, 1).cut(samples, 0)
    assert [position for span in alone for position in span] == list(range(samples))
    assert len(alone) == (parts if samples == size else ceil_div(samples, ceil_div(size, parts)))
    for rank in range(world):
        own = decide(config(size=size, k=parts), 1, world).cut(samples, rank)
        assert [span for span in own if span] == alone[rank::world]
