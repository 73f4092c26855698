"""TensorBoard and Weights & Biases, through Lightning's loggers, with their files in the run folder."""

import uuid
from contextlib import ExitStack
from pathlib import Path

from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger

from lightrl.errors import RunError
from lightrl.storage import files, layout


def open_loggers(folder: Path, frames: int, stack: ExitStack, *, tensorboard: bool, wandb: bool | str) -> list[Logger]:
    """A run that is resumed at `frames` goes on with the same curves."""
    loggers: list[Logger] = []
    if tensorboard:
        loggers.append(TensorBoardLogger(folder, "tensorboard", "", default_hp_metric=False, purge_step=frames + 1))
    if wandb:
        logger = _wandb_logger(folder, "lightrl" if wandb is True else str(wandb))
        stack.callback(logger.experiment.finish)  # or the next fit in this process would join this one
        loggers.append(logger)
    return loggers


def _wandb_logger(folder: Path, project: str) -> WandbLogger:
    import wandb

    if not (kept := folder / "wandb-id.txt").is_file():
        with files.replacing(kept) as draft:
            draft.write_text(uuid.uuid4().hex)
    config = layout.read_config(folder)
    name = f"{folder.resolve().parent.name}/{folder.name}" if folder.name.isdigit() else folder.name  # as in a sweep
    settings = {part: config[part]["settings"] for part in ("algorithm", "env", "engine")}
    logger = WandbLogger(name, folder, id=kept.read_text(), project=project, config=settings)
    try:
        logger.experiment.define_metric("*", step_metric="frames")
    except wandb.Error as error:
        raise RunError(
            f"Weights & Biases did not start: {error} Run `wandb login`, or set WANDB_MODE=offline."
        ) from error
    return logger
