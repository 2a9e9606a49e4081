"""The one part of TorchRL's trainers that its scripts borrow. rollick's own trainer is `rollick.train`."""

from torch import nn

from rollick._core.compat.torchrl_names import with_torchrl_paths

__all__ = ["ACTIVATIONS"]

ACTIVATIONS = {"elu": nn.ELU, "relu": nn.ReLU, "tanh": nn.Tanh}

__getattr__ = with_torchrl_paths(__name__)
