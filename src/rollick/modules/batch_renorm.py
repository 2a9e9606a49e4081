"""Batch renormalisation (Ioffe, 2017)."""

import torch
from torch import Tensor, nn

from rollick._core.batch import trailing
from rollick._core.checks import whole_number
from rollick._core.compat.torch import copy_for_backward


class BatchRenorm1d(nn.Module):
    """Batch norm that corrects each training batch towards the running statistics, as CrossQ needs.

    It takes ``[batch, features]`` or ``[batch, features, ...]``. In training mode, its output is
    ``weight * ((x - mean) / std * r + d) + bias``, where ``r`` and ``d`` carry no gradient and turn the
    batch's statistics into the running ones. In evaluation mode it uses the running ones alone. From Ioffe,
    2017, "Batch Renormalization: Towards Reducing Minibatch Dependence in Batch-Normalized Models".

    Args:
        num_features: The size of the input's dimension 1.
        momentum: How far each batch moves the running statistics, from 0 to 1.
        eps: A small number added to each variance before its root is taken.
        max_r: ``r`` stays between this and its inverse.
        max_d: ``d`` stays between this and its negative.
        warmup_steps: How many training batches go uncorrected at first, as in plain batch norm.
        smooth: Bring the correction in gradually over those batches.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(
        self,
        num_features: int,
        *,
        momentum: float = 0.01,
        eps: float = 1e-5,
        max_r: float = 3.0,
        max_d: float = 5.0,
        warmup_steps: int = 10000,
        smooth: bool = False,
    ) -> None:
        super().__init__()
        if not (0 <= momentum <= 1 and max_r >= 1 and max_d >= 0):
            raise ValueError(
                "momentum lies between 0 and 1, max_r is at least 1, and max_d at least 0. "
                f"They are {momentum}, {max_r} and {max_d}."
            )
        self.num_features = whole_number("num_features", num_features)
        self.warmup_steps, self.smooth = whole_number("warmup_steps", warmup_steps, least=0), smooth
        self.momentum, self.eps, self.max_r, self.max_d = momentum, eps, max_r, max_d
        self.weight = nn.Parameter(torch.ones(self.num_features))
        self.bias = nn.Parameter(torch.zeros(self.num_features))
        self.register_buffer("running_mean", torch.zeros(self.num_features))
        self.register_buffer("running_var", torch.ones(self.num_features))
        self.register_buffer("num_batches_tracked", torch.tensor(0))

    def forward(self, x: Tensor) -> Tensor:
        """Return ``x`` normalised. In training mode, move the running statistics too."""
        if x.ndim < 2 or x.shape[1] != self.num_features:
            raise ValueError(
                f"BatchRenorm1d takes the shape [batch, {self.num_features}, ...], not {list(x.shape)}."
            )
        running = copy_for_backward(torch.stack([self.running_mean, self.running_var]))
        running_mean, running_std, ndim = running[0], (running[1] + self.eps).sqrt(), x.ndim - 1
        if not self.training:
            centred, scale = x - trailing(running_mean, ndim), self.weight / running_std
            return torch.addcmul(trailing(self.bias, ndim), centred, trailing(scale, ndim))
        count, dims = x.numel() // self.num_features, [0, *range(2, x.ndim)]
        if count < 2:
            raise ValueError("One row has no variance. Call eval() on the network before it takes one row.")
        mean = x.mean(dims)
        centred = x - trailing(mean, ndim)
        variance = (centred * centred).mean(dims)
        std = (variance + self.eps).sqrt()
        with torch.no_grad():
            strength = self._strength()
            r = 1 + strength * ((std / running_std).clamp(1 / self.max_r, self.max_r) - 1)
            d = strength * ((mean - running_mean) / running_std).clamp(-self.max_d, self.max_d)
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * (count / (count - 1)), self.momentum)
            self.num_batches_tracked.add_(1)
        shift, scale = torch.addcmul(self.bias, self.weight, d), self.weight * r / std
        return torch.addcmul(trailing(shift, ndim), centred, trailing(scale, ndim))

    def extra_repr(self) -> str:
        return f"{self.num_features}, momentum={self.momentum}, warmup_steps={self.warmup_steps}"

    def _strength(self) -> Tensor:
        """Return how much of the correction applies, from 0 to 1."""
        seen = copy_for_backward(self.num_batches_tracked.to(self.running_mean.dtype))
        if self.smooth and self.warmup_steps:
            return (seen / self.warmup_steps).clamp_max(1)
        return (seen >= self.warmup_steps).to(seen.dtype)
