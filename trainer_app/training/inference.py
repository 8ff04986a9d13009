"""A rank's part in `command=evaluate` and `command=predict`."""

import time
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_utilities.core.apply_func import apply_to_collection

from trainer_app.config import secrets
from trainer_app.data.passes import IndexedPass, StreamPass
from trainer_app.errors import Failed, Refused
from trainer_app.plan.batch import count
from trainer_app.plan.plan import Plan, table
from trainer_app.protocol.heartbeat import Phase
from trainer_app.protocol.messages import EvaluateResult, EvaluateTask, PredictResult, PredictTask
from trainer_app.protocol.outcome import Ended, Outcome
from trainer_app.protocol.rank import Rank
from trainer_app.runs import predictions
from trainer_app.runs.checkpoints import fingerprint
from trainer_app.runs.files import shown
from trainer_app.runs.naming import digest
from trainer_app.training import reading
from trainer_app.training.session import Session

_SHARD_BYTES, _SHARD_SAMPLES, _SHARD_SECONDS = 64 * 2**20, 100_000, 30.0
_PROGRESS_EVERY = 0.2


class _Inference(pl.Callback):
    def __init__(self, rank: Rank, split: str, folder: str, checkpoint: str) -> None:
        self.rank, self.split, self.folder, self.path = rank, split, Path(folder), checkpoint
        self.session = session = Session(rank, split)
        session.require(
            *{
                "val": ["validation_step"],
                "test": ["test_step"],
                "predict": ["predict_step", "forward"],
            }[split]
        )
        session.loaders.require(split)
        session.loaders.take_over(split)
        content = reading.read_lightning(
            checkpoint, rank.config.trust_checkpoint, session.group, training=False
        )
        ours = content.get(reading.OURS, {})
        self.step = content.get("global_step", 0)
        session.loaders.saved_size, session.loaders.saved_micro = (
            ours.get("global_batch_size"),
            ours.get("per_device_batch_size"),
        )
        session.strategy.checkpoint = {
            k: v for k, v in content.items() if k not in ("loops", "optimizer_states")
        }
        session.callbacks = [
            each
            for each in session.callbacks
            if not isinstance(each, pl.callbacks.EarlyStopping | pl.callbacks.Checkpoint)
        ]
        self._batches, self._shown = 0, 0.0

    def run(self, method: str, **options: Any) -> None:
        session = self.session
        trainer = session.trainer(self.folder, [self])
        getattr(trainer, method)(
            session.module, datamodule=session.datamodule, ckpt_path=self.path, **options
        )

    def _start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        place, passes = self.rank.place, self.session.loaders.passes(self.split)
        layout = Plan(
            place.launcher,
            place.nodes,
            place.devices,
            None,
            {},
            backend=self.session.group.device.backend,
        ).layout()
        sizes = [
            count(each.total, "sample") if isinstance(each, IndexedPass) else "an iterable"
            for each in passes
        ]
        data = f"{self.split}: {' + '.join(sizes)} · {passes[0].batch_size} per device at once"
        self.rank.show(
            table(
                [
                    ("layout", layout),
                    ("data", data),
                    ("weights", f"{self.path} · step {self.step:,}"),
                ]
            ),
        )
        sized = [each for each in passes if isinstance(each, IndexedPass)]
        self._total = sum(map(len, sized)) if len(sized) == len(passes) else None
        self.rank.begin()

    def _advance(self, *args: Any, **kwargs: Any) -> None:
        self._batches += 1
        if (
            self.rank.config.trainer.enable_progress_bar
            and time.monotonic() - self._shown > _PROGRESS_EVERY
        ):
            self._shown = time.monotonic()
            self.rank.show_progress(self._batches, self._total, "")

    on_validation_start = on_test_start = on_predict_start = _start
    on_validation_batch_end = on_test_batch_end = _advance


def evaluate(rank: Rank, task: EvaluateTask) -> Outcome:
    split = rank.config.split
    inference = _Inference(rank, split, task.folder, task.checkpoint)
    inference.run("validate" if split == "val" else "test", verbose=False)
    if not rank.begun:
        raise Refused(
            f"data.module's {split}_dataloader() returns no loader.\nReturn one, or choose another split."
        )
    session = inference.session
    result = EvaluateResult(session.logs.latest, session.scoring.samples, inference.step)
    return Outcome("finished", result=result)


class _Prediction(_Inference):
    """Each rank writes its own shards, and needs no other until the end."""

    def __init__(self, rank: Rank, folder: str, checkpoint: str, shards: str) -> None:
        super().__init__(rank, "predict", folder, checkpoint)
        self.shards = Path(shards)
        self.held: list[dict[str, Any]] = []
        self._bytes = self._held_samples = 0
        self._written_at = time.monotonic()

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        group, passes, data = (
            self.session.group,
            self.session.loaders.passes("predict"),
            self.rank.config.data,
        )
        if len(passes) != 1:
            raise Refused(f"predict_dataloader() returns {len(passes)} loaders.\nReturn one.")
        only = self.only = passes[0]
        source = {
            "checkpoint": fingerprint(Path(self.path)),
            "data": digest(repr(secrets.mask(data.predict_dataset or data.module))),
            "samples": only.total if isinstance(only, IndexedPass) else None,
            "ranks": group.world_size
            if isinstance(only, StreamPass) and only.stream.sharded
            else None,
        }
        self.source = group.broadcast(source)
        own = predictions.done(self.shards, self.source) if self.rank.place.local_rank == 0 else []
        only.done = [
            list(span)
            for span in sorted({tuple(span) for spans in group.all_gather(own) for span in spans})
        ]

    def on_predict_batch_end(
        self, trainer: pl.Trainer, pl_module: Any, outputs: Any, *args: Any, **kwargs: Any
    ) -> None:
        if positions := list(self.session.scoring.positions):
            self.held.append(
                {
                    "indices": positions,
                    "output": apply_to_collection(
                        outputs, torch.Tensor, self._keep, allow_frozen=True
                    ),
                }
            )
            self._held_samples += len(positions)
        self._advance()
        signal = self.rank.heartbeat.signal
        full = self._bytes >= _SHARD_BYTES or self._held_samples >= _SHARD_SAMPLES
        if signal or full or time.monotonic() - self._written_at > _SHARD_SECONDS:
            self.write()
        if signal:
            raise Ended(Outcome("stopped", signal=signal))

    def _keep(self, tensor: torch.Tensor) -> torch.Tensor:
        self._bytes += tensor.numel() * tensor.element_size()
        return tensor.detach().to("cpu", copy=True)

    def write(self) -> None:
        held, self.held, self._written_at = self.held, [], time.monotonic()
        self._bytes = self._held_samples = 0
        if held:
            try:
                indices = [index for batch in held for index in batch["indices"]]
                predictions.write(
                    self.shards, indices, self.source, lambda file: torch.save(held, file)
                )
            except (OSError, RuntimeError) as error:
                raise Failed(
                    f"cannot write to {shown(self.shards)}: {error}.\nFree some space, and run the same command."
                ) from None

    def on_predict_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.write()
        self.rank.mark(Phase.ENDING, slow=True)

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        self.write()


def predict(rank: Rank, task: PredictTask) -> Outcome:
    prediction = _Prediction(rank, task.folder, task.checkpoint, task.shard_folder)
    try:
        prediction.run("predict", return_predictions=False)
    except Ended as ended:
        return ended.outcome
    done = sum(stop - start for start, stop in prediction.only.done)
    return Outcome("finished", result=PredictResult(done))
