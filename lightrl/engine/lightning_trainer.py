"""The `lightning.Trainer` of a run: its strategy, its precision, its checkpoints, and all that touches its insides."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning import LightningModule
from lightning.fabric.utilities.rank_zero import rank_zero_only
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightrl.algorithms.base import Algorithm
from lightrl.aliases import StateDict
from lightrl.distributed import collectives
from lightrl.errors import UsageError
from lightrl.fast import switch
from lightrl.networks.modes import FrozenParts
from lightrl.optim.updater import Updater
from lightrl.runtime.clock import Clock
from lightrl.runtime.fork_server import variables
from lightrl.storage import checkpoint as stored
from lightrl.storage import files

PRECISIONS = ("32-true", "bf16-mixed")
_STEP_HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step", "backward", "manual_backward")
_BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end", "on_before_batch_transfer", "on_after_batch_transfer")
_IRRELEVANT_WARNINGS = (
    "GPU available but not used",
    "You're resuming from a checkpoint that ended before the epoch ended",
    r"Found \d+ module\(s\) in eval mode",
    r".*LeafSpec",
    "`LightningModule.configure_optimizers` returned `None`",
    "The `srun` command is available",
    "The lr scheduler dict contains the key",
)


@contextmanager
def tamed_lightning() -> Iterator[None]:
    """Hides its tips, the warnings that do not apply to rollouts, and the rank and the seed that a launcher has set."""
    loggers = [logging.getLogger(f"lightning.{package}.utilities.rank_zero") for package in ("pytorch", "fabric")]
    loggers.append(logging.getLogger("lightning.pytorch.accelerators.cuda"))
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        for message in _IRRELEVANT_WARNINGS:
            warnings.filterwarnings("ignore", message)
        for logger in loggers:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        stack.enter_context(variables(PL_GLOBAL_SEED=None))
        stack.callback(setattr, rank_zero_only, "rank", getattr(rank_zero_only, "rank", 0))
        rank_zero_only.rank = collectives.rank  # type: ignore[attr-defined]
        yield


def make_trainer(
    devices: Sequence[torch.device],
    precision: Any,
    callbacks: Sequence[lightning.Callback],
    loggers: Sequence[Logger],
    folder: Path,
    fail: Callable[[Exception], None],
) -> lightning.Trainer:
    """`devices` has one for each learner. `fail` hears of whatever had to be left out of a checkpoint."""
    return lightning.Trainer(
        accelerator=devices[0].type,
        devices=len(devices) if devices[0].index is None else [device.index for device in devices],
        strategy=_ManyBackwardsDDP() if len(devices) > 1 else "auto",
        use_distributed_sampler=False,
        precision=precision,
        plugins=[_OwnProcesses(), _WholeFiles(fail)],
        callbacks=list(callbacks),
        logger=list(loggers) or False,
        default_root_dir=folder,
        max_epochs=-1,
        limit_val_batches=0,
        enable_checkpointing=any(isinstance(each, Checkpoint) for each in callbacks),
        enable_progress_bar=any(isinstance(each, ProgressBar) for each in callbacks),
        enable_model_summary=False,
        enable_autolog_hparams=False,
    )


def attach(algorithm: Algorithm, trainer: lightning.Trainer, stack: ExitStack) -> None:
    algorithm.updater.trainer, algorithm.updater.through_lightning = trainer, _must_see_steps(trainer, algorithm)
    stack.callback(setattr, algorithm, "updater", Updater())
    stack.callback(setattr, algorithm, "trainer", None)


def keep_off_our_names(trainer: Any, folder: Path) -> None:
    """A ModelCheckpoint that writes in our folder would otherwise take last.ckpt, or best.ckpt, for its own."""
    for each in trainer.callbacks:
        if isinstance(each, ModelCheckpoint) and Path(each.dirpath or "").resolve() == folder.resolve():
            if each.CHECKPOINT_NAME_LAST == "last":
                each.CHECKPOINT_NAME_LAST = "lightning-last"
            if each.filename in ("last", "best"):
                each.filename = f"lightning-{each.filename}"
            if Path(each.last_model_path).name == "last.ckpt":  # which it would delete
                each.last_model_path = ""


class AtStart(lightning.Callback):
    """Not a LambdaCallback, which Lightning would drop for one that an algorithm's `configure_callbacks` gives."""

    def __init__(self, action: Callable[[lightning.Trainer], None]) -> None:
        self._action = action

    def on_train_start(self, trainer: lightning.Trainer, pl_module: LightningModule) -> None:
        self._action(trainer)


def follow_changes(trainer: lightning.Trainer, change: Callable[[], None], *, is_resumed: bool) -> bool:
    """After the change every learner has the first one's weights, and the optimisers have any parameters that are new.

    Returns whether the optimisers had to be made again.
    """
    module = trainer.lightning_module
    before = {id(each) for each in module.parameters() if each.requires_grad}
    change()
    held = {
        id(each) for optimizer in trainer.optimizers for group in optimizer.param_groups for each in group["params"]
    }
    unheld = not is_resumed and any(
        each.requires_grad and id(each) not in before | held for each in module.parameters()
    )
    if unheld:
        module.to(trainer.strategy.root_device)
        trainer.strategy.setup_optimizers(trainer)
    if isinstance(trainer.strategy, _ManyBackwardsDDP):
        trainer.strategy.configure_ddp()
        trainer.strategy.broadcast(FrozenParts.of(module)).apply(module)
    return unheld


class StepCounter:
    """Keeps our count of updates and Lightning's count of steps together, whichever of the two saw them."""

    def __init__(self, trainer: lightning.Trainer, clock: Clock) -> None:
        self._trainer, self._clock = trainer, clock
        self._steps, self._updates = trainer.global_step, clock.updates

    def reconcile(self) -> None:
        trainer, clock = self._trainer, self._clock
        if clock.updates == self._updates:  # a training_step that steps Lightning's optimisers itself
            clock.updates += trainer.global_step - self._steps
        elif trainer.global_step == self._steps:  # ModelCheckpoint waits for these
            progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
            progress.total.completed += clock.updates - self._updates
        self._steps, self._updates = trainer.global_step, clock.updates


def _must_see_steps(trainer: Any, module: LightningModule) -> bool:
    """Whether the strategy, the precision or anybody's hook has a part in each optimiser step."""
    return _is_hooked(trainer, module, _STEP_HOOKS) or trainer.world_size > 1 or trainer.precision != "32-true"


def must_see_batches(trainer: Any, module: LightningModule, session: object) -> bool:
    """Whether each batch needs a step of Lightning's to itself."""
    is_own = switch.is_shipped(module, "training_step")  # a user's may count on `batch_idx`
    return _must_see_steps(trainer, module) or _is_hooked(trainer, module, _BATCH_HOOKS, session) or not is_own


def has_logged(trainer: Any) -> bool:
    """Whether `self.log` is in use, whose values reach loggers by Lightning's steps."""
    return bool(trainer.fit_loop.epoch_loop._results)


def _is_hooked(trainer: Any, module: LightningModule, names: Sequence[str], beside: object = None) -> bool:
    callbacks = [each for each in trainer.callbacks if each is not beside]
    return any(
        getattr(getattr(each, name), "__func__", None) is not getattr(base, name)
        for each, base in [(module, LightningModule), *((each, lightning.Callback) for each in callbacks)]
        for name in names
        if hasattr(base, name)
    )


class _OwnProcesses(LightningEnvironment):
    """We start the learners. Lightning would run the script again, or take a SLURM job's other tasks for them."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return collectives.rank

    def node_rank(self) -> int:
        return 0


class _WholeFiles(TorchCheckpointIO):
    def __init__(self, fail: Callable[[Exception], None]) -> None:
        super().__init__()
        self._fail = fail

    def load_checkpoint(self, path: str | Path, *_: Any, **__: Any) -> StateDict:
        return stored.read(Path(path)).lightning  # in the present format

    def save_checkpoint(self, checkpoint: StateDict, path: str | Path, storage_options: object = None) -> None:
        if "://" in str(path):  # a callback's own, in the cloud
            return super().save_checkpoint(checkpoint, path, storage_options)
        problems = stored.make_loadable(checkpoint)
        with files.writing(Path(path)):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
        files.write_tensors(Path(path), checkpoint)
        if problems:
            self._fail(
                UsageError(
                    f"A checkpoint would not open, since {problems[0]}. It has been saved without that. Give the "
                    "state as tensors, numbers, text, lists and dictionaries, and resume."
                )
            )


class _ManyBackwardsDDP(DDPStrategy):
    """Averages gradients after each backward pass. torch's wrapper expects one a step, over all the parameters."""

    def configure_ddp(self) -> None:
        assert self.model is not None
        for tensor in self.model.state_dict().values():
            tensor.copy_(self.broadcast(tensor.cpu()))

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        assert self.model is not None
        loss = super().backward(closure_loss, optimizer, *args, **kwargs)
        collectives.average(
            [each.grad for each in kwargs.get("inputs") or self.model.parameters() if each.grad is not None]
        )
        return loss


def keep_outputs_precise(algorithm: nn.Module, stack: ExitStack) -> None:
    """Under mixed precision, only the insides of networks are short. Returns and log-probabilities need every bit."""
    for module in algorithm.children():
        stack.enter_context(module.register_forward_hook(_widen))
        if not isinstance(module, nn.Sequential):
            keep_outputs_precise(module, stack)


def _widen(module: nn.Module, inputs: Any, output: Any) -> Any:
    return apply_to_collection(output, Tensor, lambda each: each.float() if each.dtype == torch.bfloat16 else each)
