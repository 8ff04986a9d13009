"""Builds the parts of a training run, and gives each the others that it needs.

No training logic is here. `fit.py` runs the parts, and `loop/` and `step/` say what they do.
"""

from collections.abc import Callable, Sequence
from functools import partial

import pytorch_lightning as pl

from trainer_app.compat.lightning_loop import FitHooks, replace_fit_loop
from trainer_app.data.steps import Position
from trainer_app.protocol.heartbeat import Phase
from trainer_app.protocol.messages import FitStarted, TrainTask
from trainer_app.runs.folder import RunFolder
from trainer_app.training import checks, stock_differences
from trainer_app.training.checkpoint import pretrained
from trainer_app.training.checkpoint.best import BestScore
from trainer_app.training.checkpoint.choose import store_for
from trainer_app.training.checkpoint.live.capture import Capturer
from trainer_app.training.checkpoint.live.load import LiveLoader
from trainer_app.training.checkpoint.live.state import LiveState
from trainer_app.training.checkpoint.mapped import MappedFile
from trainer_app.training.checkpoint.read import read_file
from trainer_app.training.checkpoint.restore import Restorer
from trainer_app.training.checkpoint.save import CheckpointCallback, Checkpointer
from trainer_app.training.checkpoint.saved_run import SavedRun
from trainer_app.training.evaluation_tracker import EvaluationTracker
from trainer_app.training.layout_limits import LayoutLimits
from trainer_app.training.loaders.batching import Batching, SavedBatching
from trainer_app.training.loaders.factory import LoaderFactory
from trainer_app.training.loaders.fit import FitLoaders
from trainer_app.training.loop.agreement import StepAgreement
from trainer_app.training.loop.own_reasons import OwnReasons
from trainer_app.training.loop.reporting import Reporting
from trainer_app.training.loop.saving import Saving
from trainer_app.training.loop.schedule import Schedule, Timers
from trainer_app.training.loop.stopping import Stopping
from trainer_app.training.loop.train_end import TrainEndWatcher
from trainer_app.training.loop.training_loop import TrainingLoop
from trainer_app.training.loop.validation import Validation
from trainer_app.training.metrics.loggers import Loggers
from trainer_app.training.metrics.throughput import Throughput
from trainer_app.training.parallel.choose import parallelism_for
from trainer_app.training.project import has_global_loss
from trainer_app.training.session import Session
from trainer_app.training.step.buffers import StepBuffers
from trainer_app.training.step.executor import StepExecutor
from trainer_app.training.step.feeder import MicrobatchFeeder
from trainer_app.training.step.first_step import FirstStepWatcher
from trainer_app.training.step.forward import ForwardPass
from trainer_app.training.step.global_loss import GlobalLoss
from trainer_app.training.step.loss_scaling import LossScaler
from trainer_app.training.step.manual import ManualOptimization
from trainer_app.training.step.monitor import StepMonitor
from trainer_app.training.step.nonfinite import NonFiniteLosses
from trainer_app.training.strategy import RankStrategy
from trainer_app.training.trainer import add_callbacks, build_trainer
from trainer_app.training.user_hooks import UserHooks


class _OnFitStart(pl.Callback):
    """Calls a function when the model is set up, ahead of the user's `on_fit_start` hooks."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._function()


class Training:
    """All parts of a run on one rank. Building them changes nothing in the run folder.

    `saved` is the run to go on from, if any. Without `may_save`, no checkpoint is written.
    """

    def __init__(
        self,
        session: Session,
        task: TrainTask,
        folder: RunFolder,
        saved: SavedRun | None,
        loggers: Loggers,
        may_save: bool = True,
    ) -> None:
        self.session = session
        self.task = task
        self.folder = folder
        self.saved = saved
        self.loggers = loggers
        self.init_note: str | None = None  # for the plan: what init_from has loaded
        self._rank = session.rank
        self._group = session.group
        self._config = session.rank.config
        self._module = session.project.module
        self._saved_state = saved.state if saved else None
        self.position = saved.position if saved else Position()

        self.user_hooks = UserHooks(self._module)
        self.live_state = LiveState(session.project, self.user_hooks, session.seeder, self._group)
        self._build_loaders()
        self._build_trainer(may_save)
        self._build_step_executor()
        self._build_checkpointer(may_save)
        self._build_loop()
        self.restorer = self._build_restorer(saved) if saved else None

    def fit(self, train: Callable[[], None], observers: Sequence[pl.Callback] = ()) -> None:
        """Has Lightning set everything up, call `train` in place of its loop, and tear down.

        The `observers` are callbacks that run ahead of the user's.
        """
        session = self.session
        tracker = EvaluationTracker(
            self._rank, self._module, self.loaders.validation, session.metrics, session.seeder
        )
        ours = [tracker, _OnFitStart(self._on_fit_start), *observers]
        add_callbacks(self.trainer, [*ours, CheckpointCallback(self.checkpointer)])
        replace_fit_loop(
            self.trainer,
            train,
            train_loader=self.loaders.steps,
            steps_done=lambda: self.position.step,
            epoch=self.position.epoch,
        )
        if self.restorer:
            self.restorer.prepare()
            self.trainer.num_sanity_val_steps = 0
        datamodule = session.project.datamodule
        with self.parallelism.running():
            self.trainer.fit(self._module, datamodule=datamodule, ckpt_path=self.task.checkpoint)

    def total_steps(self) -> int | None:
        """Returns the step that the run will end on, if that can be known."""
        return self.schedule.total_steps(self.loaders.steps().steps_per_epoch)

    def _prepare_weights(self) -> None:
        """Applies init_from and freeze."""
        path = self.task.init_from
        if path and not self.saved:
            file = MappedFile()
            trust = self._config.trust_checkpoint
            content = read_file(path, "init_from", trust, self._group, file)
            with file.copying_in_pieces():
                self.init_note = pretrained.load_weights(self._module, content, path)
            del content
            file.close()
        pretrained.freeze(self._module, self._config.freeze)

    def _on_fit_start(self) -> None:
        """Builds the training data, and makes the checks that need it."""
        steps = self.loaders.steps()
        checks.check_steps(steps, self._module, self._config.trainer)
        stock_differences.check_callbacks(self.user_hooks.callbacks(), self._module)
        self.parallelism.check_training()
        self.live_state.note_first_values()
        self._monitor.report_position(self.position)
        can_accumulate = self._module.automatic_optimization
        self._rank.report(FitStarted(self.position.step, steps.batch.micro, can_accumulate))

    def _build_loaders(self) -> None:
        self.loader_factory = LoaderFactory(
            self._rank,
            self._group,
            self.session.project,
            workers_may_persist=lambda: not self.user_hooks.may_change_data,
            is_legacy=self.saved is not None and self.saved.has_legacy_loaders,
        )
        saved_batching = self.saved.batching if self.saved else SavedBatching()
        batching = Batching(
            self._rank, saved_batching, self.task.max_microbatch, self.task.planned_ranks
        )
        observer = self.live_state.loader_observer
        self.loaders = FitLoaders(self.loader_factory, observer, self.position, batching)
        self.session.replace_loader_method("train", self.loaders.for_users_code)
        if self.session.project.has_data("val"):
            self.session.replace_loader_method("val", self.loaders.validation.for_lightning)

    def _build_trainer(self, may_save: bool) -> None:
        session = self.session
        self._throughput = Throughput(self._group)
        self._monitor = StepMonitor(self._rank, self._throughput)
        self._nonfinite = NonFiniteLosses(self.position)
        self._manual = ManualOptimization(self._group, session.metrics, self._nonfinite)
        self.parallelism = parallelism_for(
            self._module,
            self._config.trainer,
            self._group,
            on_gradients_ready=partial(self._monitor.enter, Phase.UPDATING),
            builder=session.builder,
        )
        self.store = store_for(session, self.folder, may_save)
        strategy = RankStrategy(
            self._rank,
            self._group,
            self.parallelism,
            session.metrics,
            checkpoint=self.saved.for_first_load(self._module) if self.saved else None,
            store=self.store,
            manual=self._manual,
            prepare_weights=self._prepare_weights,
        )
        callbacks = list(session.project.callbacks.values())
        loggers = self.loggers.for_trainer
        self.trainer = build_trainer(session, strategy, self.folder.path, callbacks, loggers)
        self.hooks = FitHooks(self.trainer)

    def _build_step_executor(self) -> None:
        session = self.session
        self.timers = Timers(self._config)
        self._own_reasons = OwnReasons(
            self._rank, self.trainer, self.timers, self._nonfinite, self.folder, self.loggers
        )
        self._agreement = StepAgreement(
            self._group,
            self._own_reasons.read,
            always_votes=lambda: self.user_hooks.may_stop_late_in_step,
        )
        is_sharded = self.parallelism.is_sharded
        sum_so_far = partial(self._group.sum, tag="the weights so far")
        self._loss_scaler = LossScaler(
            self.parallelism.own_gradients,
            self._group.world_size,
            sum_over_ranks=self._agreement.sum_weights,
            expects_counts=self._saved_state is None or self._saved_state.counted,
            sum_so_far=sum_so_far if is_sharded else None,
        )
        is_fixed = self._config.data.microbatches_per_step != "auto"
        uses_global_loss = has_global_loss(self._module)
        is_repeatable = is_fixed or uses_global_loss
        feeder = MicrobatchFeeder(
            self.trainer,
            self._group,
            self.position,
            session.seeder,
            session.metrics,
            self._monitor,
            self.user_hooks,
            is_repeatable,
        )
        shares_buffers = is_repeatable or is_sharded  # otherwise DDP does it
        buffers = StepBuffers(self.parallelism, self._group, is_fixed, shares_buffers)
        forward_pass = ForwardPass(self.trainer, self.hooks, self.parallelism)
        self.layout_limits = LayoutLimits(self._rank, self._module, self.loaders)
        first_step = FirstStepWatcher(self._module, self._group, self.layout_limits)
        global_loss = None
        if uses_global_loss:
            global_loss = GlobalLoss(
                trainer=self.trainer,
                group=self._group,
                hooks=self.hooks,
                feeder=feeder,
                forward_pass=forward_pass,
                parallelism=self.parallelism,
                buffers=buffers,
                nonfinite=self._nonfinite,
                metrics=session.metrics,
                monitor=self._monitor,
                first_step=first_step,
            )
        self.executor = StepExecutor(
            trainer=self.trainer,
            group=self._group,
            position=self.position,
            hooks=self.hooks,
            user_hooks=self.user_hooks,
            feeder=feeder,
            forward_pass=forward_pass,
            parallelism=self.parallelism,
            loss_scaler=self._loss_scaler,
            buffers=buffers,
            global_loss=global_loss,
            manual=self._manual,
            nonfinite=self._nonfinite,
            metrics=session.metrics,
            monitor=self._monitor,
            first_step=first_step,
        )

    def _build_checkpointer(self, may_save: bool) -> None:
        self.best = BestScore(self._config)
        capturer = Capturer(
            config=self._config,
            group=self._group,
            trainer=self.trainer,
            live_state=self.live_state,
            user_hooks=self.user_hooks,
            collector=self.session.metrics,
            manual=self._manual,
        )
        self.checkpointer = Checkpointer(
            rank=self._rank,
            group=self._group,
            trainer=self.trainer,
            folder=self.folder,
            store=self.store,
            capturer=capturer,
            user_hooks=self.user_hooks,
            is_enabled=may_save,
            position=self.position,
            loaders=self.loaders,
            metrics=self.session.metrics,
            csv=self.loggers.csv,
            loss_scaler=self._loss_scaler,
            best=self.best,
        )

    def _build_loop(self) -> None:
        metrics = self.session.metrics
        self.schedule = Schedule(self._config, self.position)
        validated_step = self.saved.validated_step if self.saved else None
        validation = Validation(self.trainer, self.hooks, self.position, validated_step)
        stopping = Stopping(
            rank=self._rank,
            group=self._group,
            trainer=self.trainer,
            position=self.position,
            folder=self.folder,
            agreement=self._agreement,
            own_reasons=self._own_reasons,
            losses=self._nonfinite,
            metrics=metrics,
            checkpointer=self.checkpointer,
        )
        saving = Saving(
            config=self._config,
            trainer=self.trainer,
            position=self.position,
            schedule=self.schedule,
            timers=self.timers,
            stopping=stopping,
            validation=validation,
            parallelism=self.parallelism,
            best=self.best,
            checkpointer=self.checkpointer,
        )
        reporting = Reporting(
            rank=self._rank,
            trainer=self.trainer,
            position=self.position,
            metrics=metrics,
            loggers=self.loggers,
            meter=self._throughput,
            total_steps=self.total_steps,
        )
        self.loop = TrainingLoop(
            rank=self._rank,
            trainer=self.trainer,
            position=self.position,
            hooks=self.hooks,
            loaders=self.loaders,
            executor=self.executor,
            schedule=self.schedule,
            stopping=stopping,
            reporting=reporting,
            validation=validation,
            saving=saving,
            train_end=TrainEndWatcher(self._module, self._group, self.user_hooks),
            metrics=metrics,
            monitor=self._monitor,
            live_state=self.live_state,
            seeder=self.session.seeder,
        )

    def _build_restorer(self, saved: SavedRun) -> Restorer:
        live_loader = LiveLoader(
            self._config, self._group, self.trainer, self.live_state, self.session.metrics
        )
        return Restorer(
            saved=saved,
            config=self._config,
            group=self._group,
            trainer=self.trainer,
            module=self._module,
            hooks=self.hooks,
            loaders=self.loaders,
            live_state=self.live_state,
            live_loader=live_loader,
            seeder=self.session.seeder,
        )
