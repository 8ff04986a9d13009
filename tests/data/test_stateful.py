"""An iterable with a state gives the same steps after any resume. These tests read the steps, and train nothing."""

import copy
import io
import itertools
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from tests.harness import PROJECT
from trainer_app.data import source
from trainer_app.data.loading import LoaderSettings
from trainer_app.data.stateful.fingerprint import fingerprint
from trainer_app.data.steps import Position
from trainer_app.data.stream import open_stream
from trainer_app.data.stream_steps import StreamStepSource
from trainer_app.data.whole.batch import LoaderGroup
from trainer_app.data.whole.iterated import IteratedLoaders
from trainer_app.data.whole.iterated_steps import IteratedWholeSteps
from trainer_app.plan.batch import Batch
from trainer_app.plan.whole_batches import WholeBatches
from trainer_app.protocol import forking
from trainer_app.training.checkpoint import stream_places

with mock.patch.object(sys, "path", [str(PROJECT), *sys.path]):
    import placed

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

ONE_RANK = SimpleNamespace(rank=0, world_size=1, all_gather=lambda value: [value])
FROM_STATE = "data goes on from its own state"


def nothing():
    pass


class Reading:
    """Takes steps of 20 samples as the training loop does, cut anew or as 2 `whole` batches."""

    def __init__(self, dataset, workers=0, whole=False, limit=None, uses_state=True, **loader):
        self.position, self.warnings, self.epoch = Position(), [], None
        if whole:
            loader = DataLoader(dataset, **{"batch_size": 10, "num_workers": workers} | loader)
            iterated = IteratedLoaders(LoaderGroup(loader, "data"), "train", 0, "auto", ONE_RANK, nothing)
            self.steps = IteratedWholeSteps(iterated, WholeBatches(2, 1), 0, ONE_RANK, limit, False, nothing, nothing)
        else:
            parts = source.inspect(DataLoader(dataset, **loader), "data", "train", keeps_batches=False)
            stream = open_stream(parts, 0, "auto", ONE_RANK, nothing)
            self.steps = StreamStepSource(stream, Batch(20, 1, 1), ONE_RANK, limit, cuts_in_order=False)
            self.steps.settings = LoaderSettings(0, workers)
        if uses_state:
            self.steps.use_own_state(self.warnings.append)

    def take(self, until):
        """Returns the batches up to that step."""
        batches = []
        while self.position.step < until:
            self.epoch = self.epoch or self.steps.epoch(self.position)
            step = next(self.epoch)
            batches += [repr(as_lists(microbatch.batch)) for microbatch in step.microbatches]
            self.position.advance(step)
            if step.is_last:
                self.epoch = None
        return batches

    def save(self):
        file = io.BytesIO()
        torch.save(stream_places.save(self.steps, self.position), file)
        return copy.copy(self.position), file.getvalue()

    def resume(self, saved, trust=False):
        """Returns the plan's notes."""
        self.position, content = saved
        entry = torch.load(io.BytesIO(content), weights_only=True)
        if self.steps.reader:
            self.steps.reader.load(stream_places.load(entry, self.steps, trust))
        if self.position.index:
            self.steps.open(self.position)
        return stream_places.notes(self.steps)


def as_lists(batch):
    if isinstance(batch, dict):
        return {name: as_lists(value) for name, value in batch.items()}
    return batch.tolist() if isinstance(batch, torch.Tensor) else batch


def notes_of_exact_resumes(make, stops, end, trust=False, **options):
    """Checks the steps of a reading that is resumed at each stop, against one that never asks for a state."""
    reading = Reading(make(), **options)
    batches, notes = reading.take(stops[0]), []
    for stop in [*stops[1:], end]:
        saved = reading.save()
        reading = Reading(make(), **options)
        notes += reading.resume(saved, trust)
        batches += reading.take(stop)
    assert batches == Reading(make(), uses_state=False, **options).take(end)
    return notes


BOTH_WAYS = pytest.mark.parametrize("whole", [False, True], ids=["rebatched", "whole"])


@BOTH_WAYS
@pytest.mark.parametrize("kind", ["Noisy", "HoldsGenerators", "Sticky", "ToldTheEpoch", "CountsEpochs", "Live"])
def test_it_resumes_inside_an_epoch_at_its_end_and_early_in_the_next(kind, whole):
    """An epoch has 35 steps. Close to its beginning, reading again is as short."""
    notes = notes_of_exact_resumes(getattr(placed, kind), [20, 21, 35, 37, 69], end=80, whole=whole)
    assert notes == [FROM_STATE] * 3


@BOTH_WAYS
@pytest.mark.parametrize(("kind", "workers"), [("Noisy", 2), ("Uneven", 3)])
def test_workers_resume_from_the_step_that_was_trained(kind, workers, whole):
    notes = notes_of_exact_resumes(getattr(placed, kind), [11, 24], end=36, workers=workers, whole=whole)
    assert notes == [FROM_STATE] * 2


@pytest.mark.parametrize(("loader", "steps"), [({"batch_size": None}, 25), ({"batch_size": 16, "drop_last": True}, 15)])
def test_the_settings_of_a_loader_with_workers_are_kept(loader, steps):
    def start_worker(number):
        torch.utils.data.get_worker_info().dataset.size -= number * 100

    options = {"workers": 2, "whole": True, "worker_init_fn": start_worker, **loader}
    assert notes_of_exact_resumes(placed.Noisy, [steps], end=steps + 10, **options) == [FROM_STATE]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_collate_function_draws_alike_after_a_resume(workers):
    """Nothing is read ahead of the epoch's last step, which is the 35th, and short."""
    options = {"workers": workers, "collate_fn": placed.noisy_collate}
    notes = notes_of_exact_resumes(lambda: placed.Counting(size=690), [34], end=36, **options)
    assert notes == [FROM_STATE]


@pytest.mark.slow
def test_a_spawned_worker_resumes(monkeypatch):
    first, second = Reading(placed.Noisy(), workers=1), Reading(placed.Noisy(), workers=1)
    first.take(20)
    monkeypatch.setattr(forking, "is_allowed", lambda: False)
    monkeypatch.syspath_prepend(PROJECT)
    assert second.resume(first.save()) == [FROM_STATE]
    assert second.take(35) == first.take(35)


@BOTH_WAYS
def test_a_stream_that_goes_on_from_epoch_to_epoch_does_so_after_a_resume(whole):
    assert notes_of_exact_resumes(placed.Counting, [3, 4, 9], end=12, limit=3, whole=whole) == []


@pytest.mark.parametrize(
    ("kind", "workers", "reason"),
    [
        ("OffByOne", 0, "its state does not lead to the samples that the run had"),
        ("OffByOne", 2, "its state does not lead to the samples that the run had"),
        ("ForgetsItsNoise", 0, "its state does not lead to the samples that the run had"),
        ("StuckInPlace", 0, "every later epoch would begin at the loaded state too"),
        ("CannotLoad", 0, "loading its state fails (KeyError: 'offset')"),
        ("CannotLoad", 2, "loading its state fails (KeyError: 'offset')"),
        ("CannotSave", 0, "its state_dict() cannot be saved (NotImplementedError: not yet)"),
        ("WithALock", 0, "its state_dict() cannot be saved (TypeError: cannot pickle '_thread.lock' object)"),
        ("WithAnObject", 0, "its state holds Python objects, which only trust_checkpoint=true loads"),
        ("WithASecret", 0, "its state holds a secret, which no checkpoint may"),
    ],
)
def test_a_state_that_is_of_no_use_has_the_epoch_read_again(kind, workers, reason, monkeypatch):
    monkeypatch.setenv("PLACED_TOKEN", "a-long-secret-value")
    notes = notes_of_exact_resumes(getattr(placed, kind), [20], end=38, workers=workers)
    assert notes == [f"data is read again up to the step, since {reason}"]


def test_a_trusted_checkpoint_may_hold_objects():
    assert notes_of_exact_resumes(placed.WithAnObject, [20], end=22, trust=True) == [FROM_STATE]


def test_a_state_that_cannot_be_saved_is_warned_of_once():
    reading = Reading(placed.CannotSave())
    reading.take(40)
    [warning] = reading.warnings
    assert warning.startswith("a resume will read data again, since its state_dict() cannot be saved")


def test_a_slow_state_is_taken_less_often():
    dataset = placed.Slow(size=10_000)
    Reading(dataset).take(400)
    assert dataset.calls < 10  # and not 63


@pytest.mark.parametrize(("workers", "note"), [(1, FROM_STATE), (2, "another number of workers")])
def test_another_number_of_workers(workers, note):
    first, second = Reading(placed.Counting()), Reading(placed.Counting(), workers)
    first.take(20)
    [said] = second.resume(first.save())
    assert said.endswith(note)


def test_data_that_has_changed_is_named():
    first, second = Reading(placed.Counting()), Reading(placed.Noisy())
    first.take(20)
    assert second.resume(first.save())[-1].endswith("so this resume is not exact")


def test_a_checkpoint_without_a_state_has_the_epoch_read_again():
    first, second = Reading(placed.Noisy(), uses_state=False), Reading(placed.Noisy())
    first.take(20)
    assert second.resume(first.save()) == [
        "data is read again up to the step, since the checkpoint holds no state of it"
    ]
    assert second.take(30) == first.take(30)


def test_fingerprints_follow_the_content_alone():
    text, grid = "a" * 50, torch.arange(6.0).reshape(2, 3)
    assert fingerprint([text, text, grid.T]) == fingerprint([text, "".join(text), grid.T.contiguous()])
    different = [grid, grid + 1, grid.T, grid.bfloat16(), grid[0, 0], grid[:0], np.array(["a"]), np.array([None])]
    assert len(set(map(fingerprint, different))) == len(different)


def hugging_face_streams():
    import datasets
    from datasets.distributed import split_dataset_by_node

    def rows(start=0, size=800):
        return datasets.Dataset.from_dict({"n": range(start, start + size)}).to_iterable_dataset(num_shards=4)

    def pairs(batch):
        return {"n": [first + second for first, second in itertools.pairwise(batch["n"])]}

    def mixed(other, share):
        return datasets.interleave_datasets([rows(), other], probabilities=[1 - share, share], seed=0)

    return {
        "plain": rows,
        "batched map": lambda: rows().map(pairs, batched=True, batch_size=50),
        "interleaved": lambda: mixed(rows(1000), 0.3),
        "every third": lambda: split_dataset_by_node(rows(size=2400), rank=1, world_size=3),
        "shuffled": lambda: rows().shuffle(seed=0, buffer_size=100),
        "seldom shuffled": lambda: mixed(rows(1000).shuffle(seed=0, buffer_size=100), 0.005),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "workers"), [("plain", 0), ("batched map", 2), ("interleaved", 0), ("every third", 0)]
)
def test_hugging_faces_streams_resume_from_their_states(name, workers):
    notes = notes_of_exact_resumes(hugging_face_streams()[name], [15, 30], end=65, workers=workers)
    assert notes == [FROM_STATE] * 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shuffled", "seldom shuffled"])
def test_hugging_faces_shuffle_buffer_is_known_to_be_lost(name):
    make = hugging_face_streams()[name]
    assert "leaves out the buffer" in Reading(make()).steps.why_state_is_unused
    assert notes_of_exact_resumes(make, [15], end=45) == []
