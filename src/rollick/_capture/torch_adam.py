"""Torch's own Adam and AdamW, recorded whole. Their ``step`` would take longer than all the rest of an update."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from rollick._capture.hooks import guard, live_numbers, unrecorded
from rollick._capture.rules.adam import adam_, adam_rates
from rollick._core.compat.dispatch import step_hooks

_UNUSUAL = ("amsgrad", "maximize", "capturable", "differentiable")
_OWN_HOOKS = 2  # those of `watch_optimizers`


def is_plain_adam(optimizer: Optimizer) -> bool:
    """Tell whether `record_step` does all that this optimiser's ``step`` would."""
    if type(optimizer) not in (Adam, AdamW) or sum(map(len, step_hooks(optimizer))) > _OWN_HOOKS:
        return False
    if hasattr(optimizer, "grad_scale"):  # a GradScaler has set it for a fused step
        return False
    return all(
        not any(map(group.get, _UNUSUAL))
        and not any(isinstance(value, Tensor) for value in (group["lr"], *group["betas"]))
        and len({each.dtype for each in group["params"]}) == 1
        and all(each.is_cpu and each.dtype in (torch.float32, torch.float64) for each in group["params"])
        for group in optimizer.param_groups
    )


@torch.no_grad()
def record_step(optimizer: Optimizer) -> None:
    """Take Adam's step on the optimiser's own state, with the step counts and the settings as tensors."""
    tables: list[dict[Any, Any]] = [vars(optimizer), optimizer.state, *step_hooks(optimizer)]
    for table in tables:
        guard(table)
    guard(_Length(optimizer.param_groups), "length")  # type: ignore[arg-type]
    for index, group in enumerate(optimizer.param_groups):
        guard(group, "params", "weight_decay", "decoupled_weight_decay", *_UNUSUAL)
        parameters = [each for each in group["params"] if each.grad is not None]
        states = [_state_of(optimizer, each) for each in parameters]
        if not parameters:
            continue
        lr, *others = live_numbers(_Settings(optimizer, index).read)
        counts = torch.stack([state["step"].add_(1) for state in states]).double()
        rates = adam_rates(counts, lr, *others).to(parameters[0].dtype)
        decay, one = group["weight_decay"], torch.ones((), dtype=rates.dtype)
        shrinks = decay and group["decoupled_weight_decay"]
        for parameter, state, own in zip(parameters, states, rates, strict=True):
            if shrinks:
                parameter.mul_(1 - lr * decay)
            adam_(
                parameter,
                parameter.grad,
                state["exp_avg"],
                state["exp_avg_sq"],
                own,
                one,
                0 if shrinks else decay,
            )


def _state_of(optimizer: Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    state = optimizer.state[parameter]
    if not state:
        with unrecorded():
            state["step"] = torch.zeros((), dtype=torch.float32)
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
    guard(state)
    return state


@dataclass(eq=False)
class _Settings:
    optimizer: Optimizer
    index: int

    def read(self) -> tuple[float, ...]:
        group = self.optimizer.param_groups[self.index]  # `load_state_dict` replaces the groups
        return float(group["lr"]), *group["betas"], group["eps"]


@dataclass(eq=False)
class _Length:
    """A list's length, read like a dict's entry, so that it can be guarded."""

    items: list[Any]

    def get(self, _: str, default: Any) -> int:
        return len(self.items)
