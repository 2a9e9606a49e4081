"""One way to write numbers and video to CSV files, TensorBoard, Weights & Biases or MLflow."""

from rollick.record.loggers.common import Logger
from rollick.record.loggers.csv import CSVLogger
from rollick.record.loggers.mlflow import MLFlowLogger
from rollick.record.loggers.tensorboard import TensorboardLogger
from rollick.record.loggers.utils import generate_exp_name, get_logger
from rollick.record.loggers.wandb import WandbLogger

__all__ = [
    "CSVLogger",
    "Logger",
    "MLFlowLogger",
    "TensorboardLogger",
    "WandbLogger",
    "generate_exp_name",
    "get_logger",
]
