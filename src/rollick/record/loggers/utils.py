"""Naming a run, and choosing its logger by a setting."""

import datetime
import secrets
from collections.abc import Mapping
from typing import Any

from rollick.record.loggers.common import Folder, Logger
from rollick.record.loggers.csv import CSVLogger
from rollick.record.loggers.mlflow import MLFlowLogger
from rollick.record.loggers.tensorboard import TensorboardLogger
from rollick.record.loggers.wandb import WandbLogger


def generate_exp_name(model_name: str, experiment_name: str) -> str:
    """Return a unique name for a record.

    It is ``model_name``, ``experiment_name``, eight random hexadecimal digits and the time, joined by underscores.
    """
    return (
        f"{model_name}_{experiment_name}_{secrets.token_hex(4)}_{datetime.datetime.now():%y_%m_%d-%H_%M_%S}"
    )


def get_logger(
    logger_type: str | None,
    logger_name: Folder,
    experiment_name: str,
    *,
    state_dict: Mapping[str, Any] | None = None,
    wandb_kwargs: Mapping[str, Any] | None = None,
    trackio_kwargs: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Logger | None:
    """Return the logger that a setting names, or None if ``logger_type`` is None or empty.

    Args:
        logger_type: ``"csv"``, ``"tensorboard"``, ``"wandb"`` or ``"mlflow"``. A `CSVLogger` that is made here
            writes its videos as MP4 by default.
        logger_name: The folder for the logger's files. For MLflow it may be any tracking URI.
        experiment_name: The name of the record.
        state_dict: What an earlier logger's ``state_dict()`` returned, to continue its record.
        wandb_kwargs: Keywords that are used only if the logger is a `WandbLogger`.
        trackio_kwargs: Accepted for TorchRL's sake, and ignored. rollick has no logger for Trackio.
        **kwargs: More keywords for the logger's class.
    """
    if not logger_type:
        return None
    run = {} if state_dict is None else {"id": state_dict["id"]}
    logger: Logger
    if logger_type == "csv":
        logger = CSVLogger(experiment_name, logger_name, **{"video_format": "mp4", **kwargs})
    elif logger_type == "tensorboard":
        logger = TensorboardLogger(experiment_name, logger_name, **kwargs)
    elif logger_type == "wandb":
        logger = WandbLogger(
            experiment_name, **{"save_dir": logger_name, **(wandb_kwargs or {}), **kwargs, **run}
        )
    elif logger_type == "mlflow":
        logger = MLFlowLogger(experiment_name, logger_name, **kwargs | run)
    else:
        raise NotImplementedError(
            f"logger_type is 'csv', 'tensorboard', 'wandb', 'mlflow' or None, not {logger_type!r}."
        )
    if state_dict is not None:
        logger.load_state_dict(state_dict)
    return logger
