"""Gradient clipping and Adam in a few operations, however many parameters there are."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from rollick._capture import adam_, adam_rates, guard, is_recording, live_numbers, unrecorded
from rollick._core.compat.dispatch import dict_version, has_step_hooks
from rollick._core.compat.torch import exclude_from_compile, is_tracing, require

_NOT_FINITE = (
    "The gradient's norm {}, so no weight was changed. "
    "Look for a NaN or an infinity in the batch or the loss, or lower the learning rate."
)
_MOMENTS = ("exp_avg", "exp_avg_sq")
_KERNEL_DTYPES = (torch.float32, torch.float64)


class FlatAdam(Optimizer):
    """``clip_grad_norm_`` and ``torch.optim.Adam`` as one step over flat arrays, at a fraction of their cost.

    Parameters keep their own memory, and their ``grad`` is left unclipped. `rollick.capture` records the
    whole step. Adam is from Kingma and Ba, 2015, "Adam: A Method for Stochastic Optimization".

    A gradient that is not finite changes no weight, and raises `FloatingPointError`. On the CPU, `step`
    raises it at once. A step never waits for an accelerator, so there a later step raises it, or `state_dict`
    does.

    Args:
        params: The parameters to train, or dicts that each describe a group of them, as for any torch
            optimiser.
        lr: The learning rate.
        betas: The decay rates of the running means of the gradient and of its square.
        eps: A small number added to the denominator.
        weight_decay: An L2 penalty: this times each weight is added to its gradient, after clipping.
        max_grad_norm: The most that the norm of all gradients together may be, or None for no limit.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        max_grad_norm: float | None = None,
    ) -> None:
        for name, number in {"lr": lr, "eps": eps, "weight_decay": weight_decay}.items():
            if not 0 <= number < math.inf:
                raise ValueError(f"{name} must be finite and at least 0, not {number}.")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 up to, but not including, 1, not {betas}.")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be above 0, or None for no clipping, not {max_grad_norm}.")
        self.max_grad_norm = max_grad_norm
        self._norms = _Norms(torch.device("cpu"))
        self._versions: list[int] = []
        self._packs: list[_Pack] = []
        self._unpacked: list[Tensor] = []
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @property
    def grad_norm(self) -> float | Tensor:
        """The gradients' norm at the last step, before clipping: a float on the CPU, and a tensor elsewhere."""
        last = self._norms.last
        return last.item() if last.is_cpu and not is_recording() else last.clone()

    @grad_norm.setter
    def grad_norm(self, norm: float | Tensor) -> None:
        self._norms.last.fill_(norm)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, with settings of their own if ``param_group`` gives any."""
        unknown = set(param_group) & {"amsgrad", "maximize", "decoupled_weight_decay", "max_grad_norm"}
        if unknown:
            raise TypeError(
                f"A group of FlatAdam cannot set {sorted(unknown)}. It can set {list(self.defaults)}."
            )
        _undecorated(Optimizer.add_param_group)(self, param_group)
        self._unpacked = self._unpacked + param_group["params"]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set every gradient to None, or with ``set_to_none=False`` fill it with zeros."""
        if not set_to_none:
            super().zero_grad(set_to_none=False)
            return
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    @exclude_from_compile
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Clip the gradients and update the parameters that have one.

        A ``closure`` is called first, to compute the gradients, and the step returns its result.
        """
        if has_step_hooks(self):
            return Optimizer.profile_hook_step(FlatAdam._step)(self, closure)
        return self._step(closure)

    # Keeps torch from wrapping every step in its profiler's scope, which costs as much as a small step.
    step.hooked = True  # type: ignore[attr-defined]

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state, in the form that ``torch.optim.Adam`` has."""
        self._norms.raise_if_skipped(wait=True)
        saved = _undecorated(Optimizer.state_dict)(self)
        saved["state"] = {
            index: {"step": int(state["step"]), **{name: state[name].clone() for name in _MOMENTS}}
            for index, state in saved["state"].items()
            if state
        }
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from ``state_dict``, which may be that of a `FlatAdam` or of a plain ``torch.optim.Adam``."""
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=False):
            if saved.get("amsgrad") or saved.get("maximize") or saved.get("decoupled_weight_decay"):
                raise ValueError("FlatAdam cannot go on from amsgrad, maximize or decoupled weight decay.")
            for index, parameter in zip(saved["params"], group["params"], strict=False):
                shape = state_dict["state"].get(index, {}).get("exp_avg", parameter).shape
                if shape != parameter.shape:
                    raise ValueError(
                        f"Parameter {index} is {list(parameter.shape)} but was saved with {list(shape)}."
                    )
        _undecorated(Optimizer.load_state_dict)(self, state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"max_grad_norm": self.max_grad_norm, "grad_norm": self.grad_norm}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._norms = _Norms(torch.device("cpu"))
        self.grad_norm = float(vars(self).pop("grad_norm", 0.0))
        self._pack()

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            # Every gradient is looked at, so that a recording knows which must stay absent.
            newcomers = [parameter for parameter in self._unpacked if parameter.grad is not None]
            if newcomers or self._state_versions() != self._versions:
                with unrecorded():
                    self._pack()
            if is_recording():
                self._recorded_step()
            elif runs := [run for pack in self._packs for run in pack.gather()]:
                self._norms.raise_if_skipped()
                scale = self._clipping_scale([run.flat[0] for run in runs])
                for run in runs:
                    run.update(scale)
        return loss

    def _recorded_step(self) -> None:
        """Take the step in operations that `capture` joins into one pass over each parameter."""
        guard(vars(self))
        guard(self.state)
        for state in self.state.values():
            guard(state)
        gradients = [each.grad for pack in self._packs for each in pack.parameters if each.grad is not None]
        if gradients:
            if not self._norms.last.is_cpu:
                live_numbers(self._norms.poll)
            scale = self._clipping_scale([gradient.flatten() for gradient in gradients])
            for pack in self._packs:
                pack.recorded_update(scale)  # type: ignore[arg-type]

    def _clipping_scale(self, gradients: list[Tensor]) -> float | Tensor:
        """Return the factor for the gradients. On an accelerator it is NaN where they are not finite."""
        limit, last = self.max_grad_norm, self._norms.last
        gradients = [each if each.dtype in _KERNEL_DTYPES else each.float() for each in gradients]
        squares = [gradient.dot(gradient) for gradient in gradients]
        if last.is_cpu and not is_recording():
            norm = math.sqrt(sum([square.item() for square in squares]))
            last.fill_(norm)
            if not math.isfinite(norm):
                raise FloatingPointError(_NOT_FINITE.format(f"is {norm}"))
            return 1.0 if limit is None else min(1.0, limit / (norm + 1e-6))
        last.copy_(torch.stack([square.to(last.device) for square in squares]).sum().sqrt())
        scale = torch.ones_like(last) if limit is None else (limit / (last + 1e-6)).clamp_max(1.0)
        is_finite = last < math.inf
        if last.is_cpu:
            require(is_finite, _NOT_FINITE.format("is not finite"), FloatingPointError)
            return scale
        self._norms.note(is_finite)
        return torch.where(is_finite, scale, math.nan)

    def _state_versions(self) -> list[int]:
        """Return numbers that change when a user edits ``state``, as with ``state.clear()``."""
        return [dict_version(self.state), *map(dict_version, self.state.values())]

    def _pack(self) -> None:
        """Lay out the state of every parameter that has had a gradient. Frozen ones never take memory."""
        self._packs, self._unpacked = [], []
        for group in self.param_groups:
            alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
            for parameter in group["params"]:
                if parameter.grad is None and not self.state.get(parameter):
                    self._unpacked.append(parameter)
                elif parameter.is_floating_point():
                    alike.setdefault((parameter.device, parameter.dtype), []).append(parameter)
                else:
                    raise TypeError(
                        f"FlatAdam takes real parameters, not {parameter.dtype}. Use torch.optim.Adam."
                    )
            self._packs += [_Pack(group, each, [self.state[p] for p in each]) for each in alike.values()]
        self._versions = self._state_versions()
        device = next((pack.flat.device for pack in self._packs if not pack.flat.is_cpu), torch.device("cpu"))
        if device != self._norms.last.device:
            self._norms = _Norms(device)


class _Norms:
    """The last gradient norm, and on an accelerator whether any was not finite."""

    def __init__(self, device: torch.device) -> None:
        self.last = torch.zeros(
            (), dtype=torch.float64 if device.type == "cpu" else torch.float32, device=device
        )
        self._skipped = torch.zeros((), dtype=torch.bool, device=device)
        self._seen = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=device.type == "cuda")

    def note(self, is_finite: Tensor) -> None:
        """Send the host word of a skipped step, without waiting for it to arrive."""
        self._skipped.logical_or_(~is_finite)
        if not self._skipped.is_meta:
            self._seen.copy_(self._skipped, non_blocking=True)

    def raise_if_skipped(self, wait: bool = False) -> None:
        if not (self._skipped.is_cpu or self._skipped.is_meta) and (self._skipped if wait else self._seen):
            self._seen.copy_(self._skipped.zero_())
            raise FloatingPointError(_NOT_FINITE.format("was not finite at an earlier step"))

    def poll(self) -> list[float]:
        """As the source of no live numbers, this is called before each replay."""
        with unrecorded():
            self.raise_if_skipped()
        return []


class _Pack:
    """Parameters of one group, device and dtype, whose gradients and moments lie side by side."""

    def __init__(self, group: dict[str, Any], parameters: list[Tensor], states: list[dict[str, Any]]) -> None:
        self.group, self.parameters, self.states = group, parameters, states
        sizes = [parameter.numel() for parameter in parameters]
        self.offsets = [0, *itertools.accumulate(sizes)]
        # A captured step never touches the first row, which then takes no memory.
        self.flat = parameters[0].new_empty(3, sum(sizes))
        self.flat[1:].zero_()
        self.slots, *moments = [
            [part.view(parameter.shape) for part, parameter in zip(row.split(sizes), parameters, strict=True)]
            for row in self.flat
        ]
        for name, views in zip(_MOMENTS, moments, strict=True):
            for state, view in zip(states, views, strict=True):
                state[name] = view.copy_(state[name]) if name in state else view
        self.steps = torch.tensor([int(state.get("step", 0)) for state in states], device="cpu")
        for state, step in zip(states, self.steps, strict=True):
            state["step"] = step
        self._runs: dict[tuple[int, int], _Run] = {}

    def gather(self) -> Iterator["_Run"]:
        """Copy the gradients in, and yield the runs of parameters that have one and share a step count."""
        grads: list[Any] = [parameter.grad for parameter in self.parameters]
        steps = [
            None if grad is None else step for grad, step in zip(grads, self.steps.tolist(), strict=True)
        ]
        stop = 0
        for step, members in itertools.groupby(steps):
            start, stop = stop, stop + len(list(members))
            if step is not None:
                run = self._runs.get((start, stop)) or self._new_run(start, stop)
                torch._foreach_copy_(run.slots, grads[start:stop])
                yield run

    def recorded_update(self, scale: Tensor) -> None:
        """Do what the runs do, with the step counts and the settings as tensors."""
        guard(self.group, "weight_decay")
        self.steps.add_(torch.tensor([each.grad is not None for each in self.parameters], device="cpu"))
        place = self.flat.device, torch.promote_types(self.flat.dtype, torch.float32)
        # On a GPU, a graph then holds the arithmetic, which on the host would be called from Python.
        steps, settings = self.steps.to(place[0]), live_numbers(self._settings).to(place[0])
        rates, scale = adam_rates(steps, *settings).to(*place), scale.to(*place)
        for parameter, state, own in zip(self.parameters, self.states, rates, strict=True):
            if (gradient := parameter.grad) is not None:
                adam_(parameter, gradient, *map(state.get, _MOMENTS), own, scale, self.group["weight_decay"])

    def _settings(self) -> tuple[float, ...]:
        return float(self.group["lr"]), *self.group["betas"], self.group["eps"]

    def _new_run(self, start: int, stop: int) -> "_Run":
        part = slice(start, stop)
        flat = self.flat[:, self.offsets[start] : self.offsets[stop]].unbind()
        has_kernel = self.flat.is_cpu and self.flat.dtype in _KERNEL_DTYPES
        run = _Run(self.group, self.parameters[part], self.steps[part], self.slots[part], flat, has_kernel)
        self._runs[start, stop] = run
        return run


@dataclass(frozen=True, slots=True)
class _Run:
    """Neighbours in a pack that one pass updates. Their ``slots`` hold gradients, and then changes."""

    group: dict[str, Any]
    parameters: list[Tensor]
    steps: Tensor
    slots: list[Tensor]
    flat: tuple[Tensor, ...]
    has_kernel: bool

    def update(self, scale: float | Tensor) -> None:
        step = self.steps.add_(1).tolist()[0]
        beta1, beta2 = self.group["betas"]
        # Both bias corrections, folded into two numbers.
        root = math.sqrt(1 - beta2**step)
        rates = beta1, beta2, float(self.group["lr"]) * root / (1 - beta1**step), self.group["eps"] * root
        if self.group["weight_decay"]:
            self.flat[0].mul_(scale)
            torch._foreach_add_(self.slots, self.parameters, alpha=self.group["weight_decay"])
            scale = scale * 0 + 1  # a NaN stays NaN
        if not self.has_kernel or isinstance(scale, Tensor) or is_tracing():
            _adam_changes(self.flat, torch.as_tensor(scale), *rates)
        else:
            from rollick._kernels.adam import adam_changes

            # The arrays are not cached: sending the optimizer to another process moves the memory that they view.
            gradient, mean, square = map(Tensor.numpy, self.flat)
            adam_changes(gradient, mean, square, scale, *rates)
        torch._foreach_add_(self.parameters, self.slots)


def _adam_changes(
    flat: tuple[Tensor, ...], scale: Tensor, beta1: float, beta2: float, step_size: float, eps: float
) -> None:
    """Do in torch what the kernel of this name does. A NaN ``scale`` changes nothing."""
    gradient, mean, square = flat
    scale = scale.to(gradient.device)
    skipped = scale.isnan()
    clipped = gradient * scale
    mean.copy_(torch.where(skipped, mean, mean.lerp(clipped, 1 - beta1)))
    square.copy_(torch.where(skipped, square, (square * beta2).addcmul_(clipped, clipped, value=1 - beta2)))
    torch.div(mean, square.sqrt().add_(eps), out=gradient).mul_(-step_size).masked_fill_(skipped, 0.0)


def _undecorated(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return an optimiser's method without the guard against tracing, which imports the whole compiler."""
    return getattr(method, "__wrapped__", method)
