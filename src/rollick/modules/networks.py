"""Feed-forward networks, built from their sizes."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rollick.modules.noisy import NoisyLazyLinear, NoisyLinear

Keywords = dict[str, Any] | Sequence[dict[str, Any]] | None
"""Keywords for a layer's constructor: the same for every layer, or a list with one dict for each."""

_DEFAULT_WIDTH = 32
_LAZY_TWINS: dict[Any, Callable[..., nn.Module]] = {nn.Linear: nn.LazyLinear, NoisyLinear: NoisyLazyLinear}


class SizeError(ValueError, RuntimeError):
    """A network's sizes contradict each other."""


class _Stack(nn.Sequential):
    def __getitem__(self, index: Any) -> Any:
        # nn.Sequential would pass a slice's layers to our constructor, which takes sizes.
        return nn.Sequential(*list(self)[index]) if isinstance(index, slice) else super().__getitem__(index)


class MLP(_Stack):
    """A multi-layer perceptron. Several inputs are concatenated along their last dimension.

    Each hidden layer is a linear layer, then any dropout, then any norm, then the activation. With neither
    ``depth`` nor ``num_cells``, there is no hidden layer.

    Args:
        in_features: The input's size, or None to take it from the first call.
        out_features: The output's size, or its shape, such as ``(atoms, actions)``. It must be given.
        depth: How many hidden layers there are. A list of ``num_cells`` makes this unnecessary.
        num_cells: The hidden layers' widths: a list, or one number for all ``depth`` of them. The default is
            32.
        activation_class: The class of the activation that follows each hidden layer.
        activation_kwargs: Keywords for the activations: one dict for all, or a list with one for each.
        norm_class: The class of a normalisation layer for each hidden layer, such as ``nn.LayerNorm``.
        norm_kwargs: Keywords for those layers, which must include their size: one dict for all, or a list
            with one for each.
        dropout: The probability of dropping a hidden unit. By default there is no dropout.
        bias_last_layer: Whether the output layer has a bias.
        single_bias_last_layer: Make that bias one number, which all the outputs share.
        layer_class: The class of the linear layers, such as `NoisyLinear`.
        layer_kwargs: Keywords for the linear layers: one dict for all, or a list with one for each, the
            output layer included.
        activate_last_layer: Follow the output layer with the dropout, norm and activation too.
        device: Where the weights are made. By default, torch's default device.

    Example:
        >>> import torch
        >>> from rollick.modules import MLP
        >>> network = MLP(5, 2, num_cells=[64, 64], activation_class=torch.nn.ReLU)
        >>> network(torch.randn(8, 5)).shape
        torch.Size([8, 2])
        >>> network(torch.randn(8, 3), torch.randn(8, 2)).shape  # such as an observation and an action
        torch.Size([8, 2])
    """

    def __init__(
        self,
        in_features: int | None = None,
        out_features: int | Sequence[int] | None = None,
        depth: int | None = None,
        num_cells: int | Sequence[int] | None = None,
        activation_class: Callable[..., nn.Module] = nn.Tanh,
        activation_kwargs: Keywords = None,
        norm_class: Callable[..., nn.Module] | None = None,
        norm_kwargs: Keywords = None,
        dropout: float | None = None,
        bias_last_layer: bool = True,
        single_bias_last_layer: bool = False,
        layer_class: Callable[..., nn.Module] = nn.Linear,
        layer_kwargs: Keywords = None,
        activate_last_layer: bool = False,
        device: Any = None,
    ) -> None:
        if out_features is None:
            raise SizeError("MLP needs out_features, the size of its output.")
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.out_shape = tuple(out_features) if isinstance(out_features, Sequence) else None
        self.num_cells = _widths(num_cells, depth, default_depth=0)
        self.depth = len(self.num_cells)
        sizes = [
            in_features,
            *self.num_cells,
            out_features if self.out_shape is None else math.prod(self.out_shape),
        ]
        activated = self.depth + activate_last_layer
        activations = _for_each(activation_kwargs, activated, "activation_kwargs")
        norms = _for_each(norm_kwargs, activated, "norm_kwargs")
        for index, keywords in enumerate(_for_each(layer_kwargs, self.depth + 1, "layer_kwargs")):
            is_last = index == self.depth
            keywords = {"bias": bias_last_layer or not is_last, **keywords}
            shares_bias = is_last and single_bias_last_layer and keywords["bias"]
            if shares_bias:
                keywords["bias"] = False
            if device is not None:
                keywords["device"] = device
            self.append(_linear(layer_class, sizes[index], sizes[index + 1], keywords))
            if shares_bias:
                self.append(_SharedBias())
            if index < activated:
                if dropout is not None:
                    self.append(nn.Dropout(dropout))
                if norm_class is not None:
                    self.append(norm_class(**norms[index]))
                self.append(activation_class(**activations[index]))
        if device is not None:
            self.to(device)

    def forward(self, *inputs: Tensor) -> Tensor:
        """Return the output for the concatenated ``inputs``."""
        output = super().forward(inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1))
        return output if self.out_shape is None else output.reshape(*output.shape[:-1], *self.out_shape)


class FlattenImage(nn.Module):
    """Flatten the last ``ndims_in`` dimensions into one."""

    def __init__(self, ndims_in: int = 3) -> None:
        super().__init__()
        self.ndims_in = ndims_in

    def forward(self, images: Tensor) -> Tensor:
        return images.flatten(-self.ndims_in)


class ConvNet(_Stack):
    """A stack of 2D convolutions over float pictures of the shape ``[*batch, channels, height, width]``.

    Each convolution is followed by the activation, and then by any norm.

    Args:
        in_features: The input's channels, or None to take them from the first call.
        depth: How many convolutions there are. The default is the length of any list of sizes, or else 3.
        num_cells: Their output channels: a list, or one number for all. The default is 32.
        kernel_sizes: The size of the kernels: one number for all layers, or a list with an entry for each.
        strides: The strides, given in the same way.
        paddings: The padding on each side, given in the same way.
        activation_class: The class of the activation that follows each convolution.
        activation_kwargs: Keywords for the activations: one dict for all, or a list with one for each.
        norm_class: The class of a normalisation layer for each convolution, such as ``nn.BatchNorm2d``.
        norm_kwargs: Keywords for those layers, which must include their size: one dict for all, or a list
            with one for each.
        bias_last_layer: Whether the last convolution has a bias.
        aggregator_class: The class of the module that follows the last layer. The default flattens each
            picture's features into a vector, and None leaves them as they are.
        aggregator_kwargs: Keywords for that module.
        squeeze_output: Drop the last two dimensions, where an aggregator has pooled them to size 1.
        device: Where the weights are made. By default, torch's default device.
    """

    def __init__(
        self,
        in_features: int | None = None,
        depth: int | None = None,
        num_cells: int | Sequence[int] | None = None,
        kernel_sizes: int | Sequence[Any] = 3,
        strides: int | Sequence[Any] = 1,
        paddings: int | Sequence[Any] = 0,
        activation_class: Callable[..., nn.Module] = nn.ELU,
        activation_kwargs: Keywords = None,
        norm_class: Callable[..., nn.Module] | None = None,
        norm_kwargs: Keywords = None,
        bias_last_layer: bool = True,
        aggregator_class: Callable[..., nn.Module] | None = FlattenImage,
        aggregator_kwargs: dict[str, Any] | None = None,
        squeeze_output: bool = False,
        device: Any = None,
    ) -> None:
        super().__init__()
        if depth is None and not isinstance(num_cells, Sequence):
            listed = [sizes for sizes in (kernel_sizes, strides, paddings) if isinstance(sizes, Sequence)]
            depth = len(listed[0]) if listed else None
        self.in_features = in_features
        self.num_cells = _widths(num_cells, depth, default_depth=3)
        self.depth = depth = len(self.num_cells)
        if not depth:
            raise SizeError("ConvNet needs at least one layer.")
        kernels = _for_each(kernel_sizes, depth, "kernel_sizes")
        strides, paddings = _for_each(strides, depth, "strides"), _for_each(paddings, depth, "paddings")
        activations = _for_each(activation_kwargs, depth, "activation_kwargs")
        norms = _for_each(norm_kwargs, depth, "norm_kwargs")
        for index, (channels, width) in enumerate(
            zip([in_features, *self.num_cells], self.num_cells, strict=False)
        ):
            sizes = (width, kernels[index], strides[index], paddings[index])
            convolution: Any = nn.LazyConv2d if channels is None else partial(nn.Conv2d, channels)
            self.append(convolution(*sizes, bias=bias_last_layer or index < depth - 1, device=device))
            self.append(activation_class(**activations[index]))
            if norm_class is not None:
                self.append(norm_class(**norms[index]))
        if aggregator_class is not None:
            self.append(aggregator_class(**(aggregator_kwargs or {})))
        self.squeeze_output = squeeze_output
        if device is not None:
            self.to(device)

    def forward(self, images: Tensor) -> Tensor:
        """Return the features of ``images``, which may have any number of batch dimensions."""
        if images.ndim < 3 or not images.is_floating_point():
            raise ValueError(
                f"ConvNet takes floats of shape [..., channels, height, width], not {images.dtype} of shape "
                f"{tuple(images.shape)}. The ToTensorImage transform converts an env's pixels."
            )
        features = super().forward(images.reshape(-1, *images.shape[-3:]))
        if self.squeeze_output:
            features = features.squeeze((-2, -1))
        return features.reshape(*images.shape[:-3], *features.shape[1:])

    @staticmethod
    def default_atari_dqn(num_actions: int) -> nn.Sequential:
        """Return the network that DQN used on Atari, with three convolutions and ``num_actions`` outputs."""
        return nn.Sequential(
            ConvNet._atari_convolutions(),
            MLP(out_features=num_actions, num_cells=[512], activation_class=nn.ReLU),
        )

    @staticmethod
    def _atari_convolutions(channels: int | None = None) -> "ConvNet":
        return ConvNet(
            channels,
            num_cells=[32, 64, 64],
            kernel_sizes=[8, 4, 3],
            strides=[4, 2, 1],
            activation_class=nn.ReLU,
        )


class _SharedBias(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, values: Tensor) -> Tensor:
        return values + self.bias


def _linear(
    layer_class: Callable[..., nn.Module], inputs: Any, outputs: Any, keywords: dict[str, Any]
) -> nn.Module:
    if inputs is not None:
        return layer_class(inputs, outputs, **keywords)
    if layer_class not in _LAZY_TWINS:
        raise SizeError(
            f"Only nn.Linear and NoisyLinear can infer their input size. With {layer_class}, give in_features."
        )
    return _LAZY_TWINS[layer_class](outputs, **keywords)


def _widths(num_cells: Any, depth: int | None, default_depth: int) -> list[int]:
    if depth is not None and depth < 0:
        raise SizeError(f"depth cannot be negative, and is {depth}.")
    if num_cells is None:
        return [_DEFAULT_WIDTH] * (default_depth if depth is None else depth)
    if depth is None and not isinstance(num_cells, Sequence):
        raise SizeError(
            f"num_cells={num_cells} does not say how many layers. Give depth too, or a list of widths."
        )
    widths = _for_each(num_cells, len(num_cells) if depth is None else depth, "num_cells")
    return [operator.index(width) for width in widths]


def _for_each(setting: Any, layers: int, name: str) -> list[Any]:
    """Return one setting for each layer, given a list of them, or one for all. None means no keywords."""
    if isinstance(setting, str) or not isinstance(setting, Sequence):
        return [{} if setting is None else setting] * layers
    if len(setting) != layers:
        raise SizeError(f"{name} has {len(setting)} entries for {layers} layers.")
    return list(setting)
