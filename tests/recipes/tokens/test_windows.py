import struct

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from trainer_app.errors import Refused
from trainer_app.recipes.gpt import GPT
from trainer_app.recipes.text import ByteWindows
from trainer_app.recipes.tokens import TokenWindows, by_source, dataset
from trainer_app.recipes.tokens.shards import Shards

ALL_FOR_TRAINING = {"val_fraction": 0, "test_fraction": 0}


def firsts(samples):
    return [int(tokens[0]) for tokens, _ in samples]


@pytest.fixture
def mixture(tmp_path):
    """Each token is in one source only, and follows the one before."""
    np.arange(1000, 1401, dtype=np.uint16).tofile(tmp_path / "web.bin")
    np.save(tmp_path / "code.npy", np.arange(2000, 2041))
    return {"web": {"path": tmp_path / "web.bin", "weight": 3}, "code": {"path": tmp_path / "code.npy", "weight": 1}}


def test_shards_of_every_kind_are_joined_in_order(tmp_path):
    tokens = np.arange(300, 400)
    tokens[:7].astype("<u2").tofile(tmp_path / "a.bin")
    (tmp_path / "b.bin").touch()
    np.save(tmp_path / "c.npy", tokens[7:31].astype(">i4").reshape(4, 6))
    header = struct.pack("<iii", 20240520, 1, 30).ljust(1024, b"\0")  # as llm.c writes it
    (tmp_path / "d.BIN").write_bytes(header + tokens[31:61].astype("<u2").tobytes())
    np.save(tmp_path / "e.npy", tokens[61:].astype(np.uint64))
    (tmp_path / "meta.pkl").write_text("no shard")
    shards = Shards("data.path", tmp_path, None, 400)
    assert all((shards[start : start + 40] == tokens[start : start + 40]).all() for start in range(100))
    assert shards.skipped == ["meta.pkl"]


def test_each_token_is_a_target_in_one_split(mixture):
    samples = [
        sample for split in ("train", "val", "test") for sample in TokenWindows(mixture["web"]["path"], split, 4)
    ]
    assert all((targets == inputs + 1).all() for inputs, targets in samples)
    assert sorted(token for _, targets in samples for token in targets.tolist()) == list(range(1001, 1401))
    assert len(TokenWindows(mixture["web"]["path"], "all", 4)) == 100


def test_a_source_repeats_only_when_it_is_used_up_and_epochs_go_on_with_it(mixture):
    windows, taken = TokenWindows(mixture, context=4, **ALL_FOR_TRAINING), []
    for epoch in range(4):
        windows.set_epoch(epoch)
        taken += firsts(windows)
    web, code = [each for each in taken if each < 2000], [each for each in taken if each >= 2000]
    assert (len(web), len(code)) == (330, 110)
    for own, everything in (web, list(range(1000, 1400, 4))), (code, list(range(2000, 2040, 4))):
        passes = [own[start : start + len(everything)] for start in range(0, 3 * len(everything), len(everything))]
        assert all(sorted(each) == everything for each in passes)
        assert passes[0] != passes[1] != everything


def test_with_other_weights_each_source_goes_on_from_its_place(mixture, tmp_path):
    before = TokenWindows(mixture, context=4, **ALL_FOR_TRAINING)
    web_order = [each for each in firsts(before) if each < 2000]
    np.save(tmp_path / "new.npy", np.arange(3000, 3401))
    changed = {"web": mixture["web"] | {"weight": 1}, "new": {"path": tmp_path / "new.npy", "weight": 1}}
    after = TokenWindows(changed, context=4, **ALL_FOR_TRAINING)
    new_order = [each for each in firsts(after) if each >= 3000]
    after.trainer_app_continue(before.trainer_app_state(0, 40), 0, 40)
    taken = firsts(after[index] for index in range(40, 60))
    assert [each for each in taken if each < 2000] == web_order[30:40]
    assert [each for each in taken if each >= 3000] == new_order[:10]
    assert after.trainer_app_state(0, 60)["taken"] == {"new": 10, "web": 40}


def test_the_order_depends_on_the_seed_alone_and_never_changes(mixture):
    def order(path=mixture, **options):
        return firsts(TokenWindows(path, context=4, **ALL_FOR_TRAINING, **options))

    assert order() == order(dict(reversed(mixture.items()))) != order(seed=1)
    assert order(shuffle=False)[:5] == [1000, 2000, 1004, 1008, 1012]
    assert order()[:8] == [1264, 2028, 1156, 1300, 1044, 2032, 1352, 1320]  # Stored runs continue in this order.


def test_the_plan_has_the_tokens_and_epochs_of_each_source(mixture):
    ((_, text),) = TokenWindows(mixture, context=4, **ALL_FOR_TRAINING).trainer_app_notes(200)
    assert text.splitlines() == [
        "code: 41 tokens in 1 shard · 25% of the samples · trains on 200 tokens = 5.00 epochs",
        "web: 401 tokens in 1 shard · 75% of the samples · trains on 600 tokens = 1.50 epochs",
    ]


def test_on_a_stock_trainer_the_loss_is_by_source_and_weighted(mixture, trainer):
    loaders = {name: DataLoader(each, 3) for name, each in by_source(mixture, split="val", context=4).items()}
    fit = trainer()
    fit.validate(GPT(vocab_size=2041), loaders, verbose=False)
    code, web = (fit.callback_metrics[f"val/loss/dataloader_idx_{number}"] for number in range(2))
    torch.testing.assert_close(fit.callback_metrics["val/loss"], 0.25 * code + 0.75 * web)


def test_a_hundred_gigabytes_take_no_memory_and_are_not_read(tmp_path):
    for number in range(10):
        with open(tmp_path / f"{number}.bin", "wb") as file:
            file.truncate(10**10)
    process = psutil.Process()
    memory, descriptors, read = process.memory_info().rss, process.num_fds(), process.io_counters().read_chars
    windows = TokenWindows(tmp_path, context=1024, vocab_size=50257)
    for index in range(len(windows) - 500, len(windows)):
        assert len(windows[index][0]) == 1024
    assert process.memory_info().rss - memory < 20 * 2**20
    assert process.io_counters().read_chars - read < 40 * 2**20
    assert process.num_fds() <= descriptors


def test_an_id_beyond_the_vocabulary_is_named_at_the_start_or_else_when_it_is_read(tmp_path, monkeypatch):
    np.array([5] * 900 + [256] + [5] * 99, dtype=np.uint16).tofile(tmp_path / "a.bin")
    message = "(?s)a.bin has the id 256 at position 900, .*only 256 tokens.*model.vocab_size.*data.dtype"
    with pytest.raises(Refused, match=message):
        TokenWindows(tmp_path, vocab_size=256)
    monkeypatch.setattr(dataset, "_CHECKED_AT_START", 100)
    windows = TokenWindows(tmp_path, vocab_size=256, **ALL_FOR_TRAINING)
    with pytest.raises(Refused, match=message):
        list(windows)


def array_file(array):
    def write(path):
        with open(path, "wb") as file:
            np.save(file, array)

    return write


def bytes_file(content):
    return lambda path: path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "write", "options", "message"),
    [
        ("a.bin", bytes_file(b"x" * 1001), {}, "a.bin has 1,001 bytes.*uint16.*data.dtype"),
        ("a.bin", bytes_file(b"x" * 1002), {"dtype": "UINT32"}, "a.bin has 1,002 bytes.*uint32.*data.dtype"),
        ("a.bin", bytes_file(b"x" * 1000), {"dtype": "float32"}, "data.dtype=float32 is not valid"),
        ("a.bin", np.arange(1000, dtype=np.uint32).tofile, {}, "every second id in .*a.bin.*data.dtype"),
        ("a.bin", np.arange(0, 150_000, 7, dtype=np.uint32).tofile, {}, "every second id in .*a.bin"),
        ("a.bin", bytes_file(struct.pack("<iii", 20240520, 1, 30) + bytes(1020)), {}, "30 tokens that its header"),
        ("a.bin", bytes_file(b"xx" * 70), {}, "70 tokens for a context of 64, which is too short"),
        ("a.npy", bytes_file(b"x" * 1000), {}, "a.npy does not open.*rename it to .bin"),
        ("a.npy", array_file(np.zeros(999)), {}, "a.npy holds float64"),
        ("a.npy", array_file(np.array([{}])), {}, "a.npy does not open"),
        ("a.npy", array_file(np.ones((30, 30), dtype=int).T), {}, "column by column"),
        ("a.npy", array_file(np.full(999, -100)), {}, "a.npy has the id -100 at position 0"),
        ("a.txt", bytes_file(b"text"), {}, "no .bin or .npy file, only a.txt.*trainer_app.recipes.tokens"),
    ],
)
def test_a_shard_that_cannot_be_used_is_named(tmp_path, name, write, options, message):
    write(tmp_path / name)
    with pytest.raises(Refused, match=f"(?s){message}"):
        TokenWindows(tmp_path, **options)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        *(({"path": "x", "weight": bad}, f"data.path.code.weight={bad} must") for bad in (0, -1, "heavy", True, None)),
        ({"path": "x", "weight": float("inf")}, "data.path.code.weight=inf must"),
        ({"path": "x", "weight": 1e-9}, "data.path.code.weight=1e-09 is less than a millionth"),
        ({"path": "x"}, "data.path.code=.* must have a path and a weight"),
        ("x", "data.path.code=x must have a path and a weight"),
        ({"path": None, "weight": 1}, "data.path.code.path=None is not a path"),
        ({"path": "missing", "weight": "1e-2"}, "data.path.code.path=missing does not exist"),
    ],
)
def test_a_wrong_source_is_named_by_its_key(mixture, entry, message):
    with pytest.raises(Refused, match=message):
        TokenWindows(mixture | {"code": entry})


def test_doubtful_shards_get_a_warning(tmp_path):
    for name in "train.bin", "val.bin", "interval.bin":
        np.arange(1000, dtype=np.uint32).tofile(tmp_path / name)
    _, width, held_out = (text for _, text in TokenWindows(tmp_path, dtype="uint16").trainer_app_notes(None))
    assert "every second id" in width
    assert "also trains on val.bin." in held_out
    assert len(TokenWindows(tmp_path / "val.bin", dtype="uint32").trainer_app_notes(None)) == 1


@pytest.mark.parametrize(("name", "warns"), [("a.bin", True), ("a.npy", True), ("a.tokens", True), ("a.txt", False)])
def test_shards_as_text_get_a_warning_that_names_data_tokens(tmp_path, name, warns):
    (tmp_path / name).write_bytes(np.arange(999, dtype=np.uint16).tobytes() if warns else "née ".encode() * 99)
    notes = dict(ByteWindows(tmp_path).trainer_app_notes(None))
    assert ("data=tokens" in notes.get("warning", "")) is warns


def test_a_mixture_as_text_is_refused(mixture):
    with pytest.raises(Refused, match="only data=tokens takes"):
        ByteWindows(mixture)
