import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer_app.config.parse import parse
from trainer_app.errors import Refused
from trainer_app.plan.batch import Batch, ceil_div, decide

QUICK = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def config(size="auto", most="auto", times="auto", module=False, fallback=None):
    data = {"module" if module else "train_dataset": {"_target_": "x"}, "fallback": {"global_batch_size": fallback}}
    data |= {"global_batch_size": size, "per_device_batch_size": most}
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
        ({"size": 512, "most": 8, "times": 4}, {}, (512, 4, 7)),
        ({"fallback": 64}, {}, (64, 1, 4)),
        ({"module": True}, {"loader": 3}, (60, 1, 3)),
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
