"""Loggers for numbers and video, and the transforms that film an env."""

from rollick._core.compat.torchrl_names import with_torchrl_paths
from rollick.record.loggers import (
    CSVLogger,
    Logger,
    MLFlowLogger,
    TensorboardLogger,
    WandbLogger,
    generate_exp_name,
    get_logger,
)
from rollick.record.recorder import PixelRenderTransform, VideoRecorder

__all__ = [
    "CSVLogger",
    "Logger",
    "MLFlowLogger",
    "PixelRenderTransform",
    "TensorboardLogger",
    "VideoRecorder",
    "WandbLogger",
    "generate_exp_name",
    "get_logger",
]

__getattr__ = with_torchrl_paths(__name__)
