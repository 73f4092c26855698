"""The `lightning.Trainer` of a run: its strategy, its precision and how it writes checkpoints."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning import LightningModule
from lightning.fabric.utilities.rank_zero import rank_zero_only
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightrl import storage
from lightrl.distributed import collectives

PRECISIONS = ("32-true", "bf16-mixed")
_STEP_HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step", "backward", "manual_backward")


def make_trainer(
    devices: Sequence[torch.device],
    precision: Any,
    callbacks: Sequence[lightning.Callback],
    loggers: Sequence[Logger],
    folder: Path,
) -> lightning.Trainer:
    """`devices` has one for each learner."""
    # Lightning would read this from a scheduler's variables.
    rank_zero_only.rank = collectives.rank  # type: ignore[attr-defined]
    return lightning.Trainer(
        accelerator=devices[0].type,
        devices=len(devices) if devices[0].index is None else [device.index for device in devices],
        strategy=_ManyBackwardsDDP() if len(devices) > 1 else "auto",
        use_distributed_sampler=False,
        precision=precision,
        plugins=[_OwnProcesses(), _WholeFiles()],
        callbacks=list(callbacks),
        logger=list(loggers) or False,
        default_root_dir=folder,
        max_epochs=-1,
        limit_val_batches=0,
        enable_checkpointing=any(isinstance(each, Checkpoint) for each in callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_autolog_hparams=False,
    )


def must_see_steps(trainer: Any, module: LightningModule) -> bool:
    """Whether the strategy, the precision or anybody's hook has a part in each optimiser step."""
    listeners = [(module, LightningModule), *((each, lightning.Callback) for each in trainer.callbacks)]
    hooked = any(
        getattr(getattr(each, name), "__func__", None) is not getattr(base, name)
        for each, base in listeners
        for name in _STEP_HOOKS
        if hasattr(base, name)
    )
    return hooked or trainer.world_size > 1 or trainer.precision != "32-true"


class _OwnProcesses(LightningEnvironment):
    """We start the learners. Lightning would run the script again, or take a SLURM job's other tasks for them."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return collectives.rank


class _WholeFiles(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):  # a callback's own, in the cloud
            return super().save_checkpoint(checkpoint, path, storage_options)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        storage.write_tensors(Path(path), checkpoint)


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


@contextmanager
def full_precision_outputs(algorithm: nn.Module, precision: str) -> Iterator[None]:
    """Under mixed precision, only the insides of networks are short. Returns and log-probabilities need every bit."""
    with ExitStack() as hooks:
        waiting = [] if precision == "32-true" else list(algorithm.children())
        while waiting:
            module = waiting.pop()
            hooks.enter_context(module.register_forward_hook(_widen))
            waiting += [] if isinstance(module, nn.Sequential) else module.children()
        yield


def _widen(module: nn.Module, inputs: Any, output: Any) -> Any:
    return apply_to_collection(output, Tensor, lambda each: each.float() if each.dtype == torch.bfloat16 else each)
