"""A policy's weights, in any of the forms that users hold them."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn

from rollick.envs._engine.snapshots import copied


def weights_of(source: object) -> dict[str, Any]:
    """Return the parameters and buffers of a module, a TensorDict or a state dict, as a state dict."""
    if isinstance(source, nn.Module):
        return source.state_dict()
    if isinstance(source, TensorDictBase):
        return dict(source.flatten_keys(".").items())
    if isinstance(source, Mapping):
        return dict(source)
    raise TypeError(f"Weights are a module, a TensorDict or a state dict, not a {type(source).__name__}.")


def load_weights(policy: object, source: object) -> None:
    """Copy the weights of ``source`` into ``policy``."""
    if not isinstance(policy, nn.Module):
        raise no_weights_error(policy)
    policy.load_state_dict(weights_of(source))


def no_weights_error(policy: object) -> TypeError:
    """Return the error for weights that are given to a policy which is no module."""
    return TypeError(f"This collector's policy is {policy!r}, which has no weights. Give it an nn.Module.")


def saved_weights(policy: object) -> dict[str, Any] | None:
    """Return a copy of the policy's state dict, or None if it is no module."""
    return copied(policy.state_dict()) if isinstance(policy, nn.Module) else None


def on_device(policy: Callable[..., Any] | None, device: torch.device | None) -> Callable[..., Any] | None:
    """Return ``policy``, or a copy on ``device`` if it has weights elsewhere."""
    if device is None or not isinstance(policy, nn.Module):
        return policy
    is_there = all(tensor.device == device for tensor in (*policy.parameters(), *policy.buffers()))
    return policy if is_there else copy.deepcopy(policy).to(device)
