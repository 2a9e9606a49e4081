"""Linear layers that explore through noise on their weights (Fortunato et al., 2018)."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from rollick._core.exploration import ExplorationType, exploration_type


class _Mode(threading.local):
    def __init__(self) -> None:
        self.is_in_loss = False  # torch.compile fails if the first write is to a class's default


_MODE = _Mode()


@contextmanager
def training_the_noise() -> Iterator[None]:
    """Make noisy layers use their noise wherever its scale can get a gradient, as inside a loss."""
    earlier, _MODE.is_in_loss = _MODE.is_in_loss, True
    try:
        yield
    finally:
        _MODE.is_in_loss = earlier


class NoisyLinear(nn.Module):
    """A linear layer that explores through noise on its weights, which are ``mu + sigma * epsilon``.

    It learns ``mu`` and ``sigma``. The noise ``epsilon`` stays the same until ``network.apply(reset_noise)``
    draws new noise. This is the factorised form in Fortunato et al., 2018, "Noisy Networks for Exploration".

    Args:
        in_features: The input's size.
        out_features: The output's size.
        bias: Whether the layer adds a bias, which is noisy too.
        device: Where the weights are made. By default, torch's default device.
        dtype: The dtype of the weights. By default, torch's default.
        std_init: Sets the first ``sigma``, which is this over the square root of the input's size. For the
            bias, it is this over the square root of the output's size.
        use_exploration_type: Use the noise under ``ExplorationType.RANDOM``, as in a collector, and while a
            loss trains the layer. With False, use it whenever the layer is in training mode.
    """

    weight_epsilon: Tensor
    bias_epsilon: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        std_init: float = 0.5,
        use_exploration_type: bool | None = True,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = int(in_features), int(out_features)
        self.std_init, self.use_exploration_type = std_init, use_exploration_type is not False
        weight = torch.empty(self.out_features, self.in_features, device=device, dtype=dtype)
        self.weight_mu, self.weight_sigma = nn.Parameter(weight.clone()), nn.Parameter(weight.clone())
        self.register_buffer("weight_epsilon", weight)
        self.bias_mu: Any = nn.Parameter(weight.new_empty(self.out_features)) if bias else None
        self.bias_sigma: Any = nn.Parameter(weight.new_empty(self.out_features)) if bias else None
        self.register_buffer("bias_epsilon", weight.new_empty(self.out_features) if bias else None)
        self.reset_parameters()
        self.reset_noise()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw ``mu`` afresh, and set ``sigma`` to its first value."""
        if not self.in_features:
            return
        bound = self.in_features**-0.5
        self.weight_mu.uniform_(-bound, bound)
        self.weight_sigma.fill_(self.std_init * bound)
        if self.bias_mu is not None:
            self.bias_mu.uniform_(-bound, bound)
            self.bias_sigma.fill_(self.std_init * self.out_features**-0.5)

    def reset_noise(self) -> None:
        """Draw new noise: a number for each input and each output, and for a weight their product."""
        if not self.in_features:
            return
        inputs, outputs = self._noise(self.in_features), self._noise(self.out_features)
        self.weight_epsilon.copy_(outputs.outer(inputs))
        if self.bias_mu is not None:
            self.bias_epsilon.copy_(outputs)

    @property
    def weight(self) -> Tensor:
        """The weight that a call would use now."""
        return self._in_use(self.weight_mu, self.weight_sigma, self.weight_epsilon)

    @property
    def bias(self) -> Tensor | None:
        """The bias that a call would use now."""
        if self.bias_mu is None:
            return None
        return self._in_use(self.bias_mu, self.bias_sigma, self.bias_epsilon)

    def forward(self, features: Tensor) -> Tensor:
        """Return ``features @ weight.T + bias``."""
        return nn.functional.linear(features, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"

    def _noise(self, size: int) -> Tensor:
        noise = torch.randn(size, dtype=self.weight_mu.dtype, device=self.weight_mu.device)
        return noise.sign() * noise.abs().sqrt()

    def _in_use(self, mu: Tensor, sigma: Tensor, epsilon: Tensor) -> Tensor:
        if self.use_exploration_type:
            # A target's weights need no gradient. Its copy of the noise is stale, so it uses the means.
            is_trained = _MODE.is_in_loss and sigma.requires_grad
            is_noisy = is_trained or exploration_type() is ExplorationType.RANDOM
        else:
            is_noisy = self.training
        return torch.addcmul(mu, sigma, epsilon) if is_noisy else mu


class NoisyLazyLinear(LazyModuleMixin, NoisyLinear):
    """A `NoisyLinear` that takes the size of its input from its first call.

    Args:
        out_features: The output's size.
        bias: Whether the layer adds a bias, which is noisy too.
        device: Where the weights are made. By default, torch's default device.
        dtype: The dtype of the weights. By default, torch's default.
        std_init: Sets the first ``sigma``, which is this over the square root of the input's size. For the
            bias, it is this over the square root of the output's size.
        use_exploration_type: Use the noise under ``ExplorationType.RANDOM``, as in a collector, and while a
            loss trains the layer. With False, use it whenever the layer is in training mode.
    """

    cls_to_become = NoisyLinear

    def __init__(
        self,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        std_init: float = 0.5,
        use_exploration_type: bool | None = True,
    ) -> None:
        super().__init__(0, out_features, bias, device, dtype, std_init, use_exploration_type)
        placement: dict[str, Any] = {"device": device, "dtype": dtype}
        self.weight_mu: Any = nn.UninitializedParameter(**placement)
        self.weight_sigma: Any = nn.UninitializedParameter(**placement)
        self.weight_epsilon = nn.UninitializedBuffer(**placement)

    def initialize_parameters(self, features: Tensor) -> None:
        """Make weights that fit the input ``features``, unless a state dict has given them."""
        self.in_features = features.shape[-1]
        if self.has_uninitialized_params():
            for tensor in self.weight_mu, self.weight_sigma, self.weight_epsilon:
                tensor.materialize((self.out_features, self.in_features))  # type: ignore[union-attr]
            self.reset_parameters()
            self.reset_noise()


def reset_noise(layer: nn.Module) -> None:
    """Draw new noise for ``layer``, if it has any. For a whole network: ``network.apply(reset_noise)``."""
    if hasattr(layer, "reset_noise"):
        layer.reset_noise()  # type: ignore[operator]
