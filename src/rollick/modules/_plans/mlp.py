"""Networks of known types as plain functions, which skip ``nn.Module``'s cost on every call."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict.nn import NormalParamExtractor
from torch import Tensor, nn

from rollick._core.compat.torch import is_hooked, is_tracing, plain_weights
from rollick.modules._plans.fused import FUSIBLE, Activation, fused_mlp, should_fuse, unfused_mlp
from rollick.modules.networks import MLP

_DIRECT: dict[type, Activation] = {nn.Tanh: torch.tanh, nn.ReLU: torch.relu, nn.Sigmoid: torch.sigmoid}
_ELEMENTWISE = (nn.ELU, nn.GELU, nn.SiLU, nn.LeakyReLU, nn.Mish, nn.Softplus, nn.SELU, nn.ReLU6, nn.Hardtanh)


class PlainMLP:
    """Linear layers, each followed by an elementwise activation or None. Weights are read on each call."""

    def __init__(self, layers: list[nn.Linear], activations: list[Activation | None]) -> None:
        self.layers = layers
        self.activations = activations
        self._is_fusible = all(activation in FUSIBLE for activation in activations)

    def __call__(self, *inputs: Tensor) -> Tensor:
        """Return the output for the concatenated ``inputs``."""
        features = inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1)
        weights: list[Any] = []
        for layer in self.layers:
            own = plain_weights(layer)
            if own is None:
                return self._call_layers(features)
            weights += own
        if self._is_fusible and not is_tracing() and should_fuse(features, weights, self.activations):
            return fused_mlp(features, weights, self.activations)
        return unfused_mlp(features, weights, self.activations)

    def _call_layers(self, features: Tensor) -> Tensor:
        for layer, activation in zip(self.layers, self.activations, strict=True):
            features = layer(features) if activation is None else activation(layer(features))
        return features


def function_of(module: Any) -> Callable[..., Any]:
    """Return the cheapest callable that does what ``module`` does: at worst, ``module`` itself."""
    links: list[Callable[..., Any]] = []
    layers: list[nn.Linear] = []
    activations: list[Activation | None] = []
    for part in _parts(module):
        activation = _activation_of(part)
        if _is_linear(part):
            layers.append(part)
            activations.append(None)
        elif activation is not None and layers and activations[-1] is None:
            activations[-1] = activation
        else:
            if layers:
                links.append(PlainMLP(layers, activations))
                layers, activations = [], []
            links.append(activation or _forward_of(part))
    if layers:
        links.append(PlainMLP(layers, activations))
    if len(links) == 1:
        return links[0]
    return _chain(links) if links else module


def _chain(links: list[Callable[..., Any]]) -> Callable[..., Any]:
    first, *others = links

    def chain(*inputs: Any) -> Any:
        value = first(*inputs)
        for link in others:
            value = link(value)
        return value

    return chain


def _parts(module: Any) -> Iterator[Any]:
    """Yield the layers of nested sequences, in order."""
    is_flat_mlp = type(module) is MLP and module.out_shape is None and _is_linear(module[0])
    if (is_flat_mlp or type(module) is nn.Sequential) and not is_hooked(module):
        for layer in module:
            yield from _parts(layer)
    else:
        yield module


def _is_linear(module: Any) -> bool:
    return type(module) is nn.LazyLinear or (type(module) is nn.Linear and not is_hooked(module))


def _activation_of(module: Any) -> Activation | None:
    if is_hooked(module):
        return None
    return module.forward if type(module) in _ELEMENTWISE else _DIRECT.get(type(module))


def _forward_of(module: Any) -> Callable[..., Any]:
    if type(module) is not NormalParamExtractor or is_hooked(module):
        return module
    mapping, least = module.scale_mapping, module.scale_lb
    if isinstance(mapping, nn.Module) and not is_hooked(mapping):
        mapping = mapping.forward
    # The default mapping adds a floor of its own, which makes the clamp idle.
    is_floored = getattr(module.scale_mapping, "min_val", 0.0) >= least

    def extract(parameters: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        loc, raw_scale = parameters.chunk(2, -1)
        scale = mapping(raw_scale)
        return loc, scale if is_floored else scale.clamp_min(least), *others

    return extract
