"""Gradient steps on a loss. An update is a function of tensors, which is recorded once and then replayed."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rollick._capture import capture
from rollick._core.batch import Batch
from rollick._core.keys import Key
from rollick.modules import BatchRenorm1d
from rollick.objectives import FlatAdam, HardUpdate, LossModule, SoftUpdate
from rollick.training.settings.common import Settings

Metrics = dict[tuple[str, ...], Tensor]
"""A dict with one entry, from the names of an update's terms to a tensor with their values along its last dimension."""
Items = Tensor | dict[Key, Tensor]
"""What differs from one update to the next, stacked along a first dimension."""
MakeMinibatch = Callable[..., Batch]

_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}
DIVERGED = "Check the env's rewards and observations for NaN and huge values, or lower learning_rate."


@dataclass
class Stage:
    """One optimiser's part in an update. TD3, for example, has one stage for its critics and one for its actor.

    Args:
        terms: A function from a minibatch to named scalars. All are logged, and those whose names start with
            ``"loss"`` are minimised. For prioritized replay it also writes ``"td_error"`` into the minibatch.
        parameters: The weights that this stage trains. The learner's loss must hold them.
        every: The stage takes part in one update out of this many.
    """

    terms: Callable[[Batch], Mapping[Any, Tensor]]
    parameters: Iterable[Tensor]
    every: int = 1


class Learner:
    """Makes a loop's updates: gradient steps with Adam, by the run's learning rate, schedule and clipping.

    Unless the settings turn ``capture`` off, each update is recorded once and then replayed. So the loss should only
    compute on tensors, and read no value into Python.

    Args:
        settings: The run's settings.
        loss: The loss, which holds every network that is trained. Checkpoints keep its ``state_dict``.
        stages: The parts of an update, in order, each with an optimiser of its own. By default there is one, for
            all the terms and parameters of ``loss``.
        targets: The updater of the target networks, if there are any. It steps after each update in which the last
            stage has taken part.
        scheduled: The names of buffers of ``loss``, such as ``"clip_epsilon"``, that fall with the learning rate.
        ignored: The names of terms that are neither minimised nor logged.
        betas: The decay rates of Adam's two moments.
    """

    def __init__(
        self,
        settings: Settings,
        loss: LossModule,
        *,
        stages: Sequence[Stage] = (),
        targets: SoftUpdate | HardUpdate | None = None,
        scheduled: Sequence[str] = (),
        ignored: Sequence[str] = (),
        betas: tuple[float, float] = (0.9, 0.999),
    ) -> None:
        self.settings = settings
        self.device = torch.device(settings.device)
        self.stages = list(stages) or [Stage(loss.terms, loss.parameters())]
        trained = [[each for each in stage.parameters if each.requires_grad] for stage in self.stages]
        before = list(loss.parameters())
        self.loss = loss.to(self.device)
        # Some devices get new parameter objects.
        moved: dict[Tensor, Tensor] = dict(zip(before, loss.parameters(), strict=True))
        if any(parameter not in moved for parameters in trained for parameter in parameters):
            raise ValueError(
                "A stage trains weights that the loss does not hold, so no checkpoint would keep them."
            )
        options: dict[str, Any] = {
            "betas": betas,
            "eps": settings.adam_epsilon,
            "max_grad_norm": settings.max_grad_norm or None,
        }
        self.optimizers = [
            FlatAdam([moved[each] for each in parameters], lr=settings.learning_rate, **options)
            for parameters in trained
        ]
        self.targets = targets
        self.updates = 0
        can_replay = self.device.type == "cpu" or (self.device.type == "cuda" and settings.cuda_graph)
        self._is_captured = settings.capture and can_replay and not settings.compile
        if settings.compile and _can_compile(self.device):
            for stage in self.stages:
                stage.terms = torch.compile(stage.terms)
        self._first_values = {name: loss.get_buffer(name).clone() for name in scheduled}
        self._ignored = ignored
        self._factor = 1.0
        self._updates: dict[tuple[bool, ...], Callable[..., Any]] = {}
        self._has_modes = settings._runs_users_modules or any(
            isinstance(part, BatchRenorm1d) for part in loss.modules()
        )
        self._set_training(False)

    def state_dict(self) -> dict[str, Any]:
        """Return the number of updates, and the state of the loss, the optimisers and the target updater."""
        return {
            "updates": self.updates,
            "loss": self.loss.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "targets": {} if self.targets is None else self.targets.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the ``state`` that `state_dict` returned."""
        self.updates, self._factor = state["updates"], math.nan
        self.loss.load_state_dict(state["loss"])
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        if self.targets is not None:
            self.targets.load_state_dict(state["targets"])

    def _follow_schedule(self, frames: int) -> float:
        """Set and return the learning rate for a run that has come this far."""
        factor = _SCHEDULES[self.settings.schedule](min(frames / self.settings.total_frames, 1.0))
        if factor != self._factor:
            self._factor = factor
            for optimizer in self.optimizers:
                optimizer.param_groups[0]["lr"] = factor * self.settings.learning_rate
            for name, first in self._first_values.items():
                torch.mul(first, factor, out=self.loss.get_buffer(name))
        return factor * self.settings.learning_rate

    def _learn(self, make_minibatch: MakeMinibatch, items: Items, *shared: Batch) -> list[Metrics]:
        """Make an update on each ``make_minibatch(items[i], *shared)``. A learner has one such function."""
        count = len(items if isinstance(items, Tensor) else items["action"])
        arguments = ((_row(items, index), *shared) for index in range(count))
        if not self._is_captured or any(stage.every > 1 for stage in self.stages):
            return [self._learn_once(make_minibatch, *each)[0] for each in arguments]
        self._set_training(True)
        try:
            metrics, _ = self._update_for(make_minibatch, (True,) * len(self.stages)).for_each(items, *shared)
        except FloatingPointError as error:
            raise self._divergence(itertools.starmap(make_minibatch, arguments)) or error from None
        self._set_training(False)
        self.updates += count
        return [metrics]

    def _learn_once(self, make_minibatch: MakeMinibatch, *arguments: Any) -> tuple[Metrics, Tensor | None]:
        """Make one update. Return its metrics, and its TD errors if the minibatch has importance weights."""
        self.updates += 1
        due = tuple([self.updates % stage.every == 0 for stage in self.stages])
        if True not in due:
            return {}, None
        self._set_training(True)
        try:
            result = self._update_for(make_minibatch, due)(*arguments)
        except FloatingPointError as error:
            raise self._divergence([make_minibatch(*arguments)]) or error from None
        self._set_training(False)
        return result

    def _set_training(self, mode: bool) -> None:
        """Dropout and batch statistics work only in updates."""
        if self._has_modes:
            self.loss.train(mode)

    def _update_for(self, make_minibatch: MakeMinibatch, due: tuple[bool, ...]) -> Any:
        """Return the update in which just the stages that are ``due`` take part."""
        if due not in self._updates:
            loss = self.loss

            def update(*arguments: Any) -> tuple[Metrics, Tensor | None]:
                loss  # noqa: B018  (a recording watches the modules that its function names)
                return self._update(make_minibatch, due, *arguments)

            update.__qualname__ = "The update"
            self._updates[due] = self._replayed(update)
        return self._updates[due]

    def _replayed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return ``function`` captured, if the settings and the device allow."""
        if not self._is_captured:
            return function
        captured = capture(function, cuda_graph=self.settings.cuda_graph)
        captured._is_sealed = not self.settings._runs_users_modules
        return captured

    def _update(
        self, make_minibatch: MakeMinibatch, due: tuple[bool, ...], *arguments: Any
    ) -> tuple[Metrics, Tensor | None]:
        """Take a gradient step for each stage that is due. This reads no value into Python."""
        minibatch = make_minibatch(*arguments)
        metrics: dict[str, Tensor] = {}
        for stage, optimizer in itertools.compress(zip(self.stages, self.optimizers, strict=True), due):
            terms = self._scalars(stage, minibatch)
            optimizer.zero_grad()
            torch.autograd.backward(
                [term for name, term in terms.items() if _is_loss(name) and term.requires_grad]
            )
            optimizer.step()
            metrics |= {name: term.detach().float() for name, term in terms.items()}
            # With several stages, each norm is named after the stage's first term.
            part = next(iter(terms)).removeprefix("loss") if len(self.stages) > 1 else ""
            metrics[f"grad_norm{part}"] = optimizer._norms.last.to(torch.float32, copy=True)
        if self.targets is not None and due[-1]:
            self.targets.step()
        td_error = minibatch.get("td_error") if "priority_weight" in minibatch else None
        return {tuple(metrics): torch.stack(list(metrics.values()))}, td_error

    def _scalars(self, stage: Stage, minibatch: Batch) -> dict[str, Tensor]:
        terms = stage.terms(minibatch).items()
        return {
            name: term.reshape(()) for name, term in terms if term.numel() == 1 and name not in self._ignored
        }

    @torch.no_grad()
    def _divergence(self, minibatches: Iterable[Batch]) -> FloatingPointError | None:
        """Return an error that names the term to blame for a gradient that is not finite, if there is one."""
        for minibatch in minibatches:
            for stage in self.stages:
                for name, term in self._scalars(stage, minibatch).items():
                    if _is_loss(name) and not term.isfinite():
                        return FloatingPointError(
                            f"{name} became {term.item()} after about {self.updates:,} updates. {DIVERGED}"
                        )
        return None


def _is_loss(name: str) -> bool:
    return name.startswith("loss")


def _row(items: Items, index: int) -> Items:
    return items[index] if isinstance(items, Tensor) else {key: value[index] for key, value in items.items()}


def _can_compile(device: torch.device) -> bool:
    """Tell whether ``torch.compile`` works on this machine, and warn if it does not."""
    try:
        torch.compile(lambda tensor: tensor + 1)(torch.zeros(2, device=device))
    except RuntimeError as error:
        warnings.warn(
            f"torch.compile does not work here ({str(error).splitlines()[0]}), so training goes on without it. "
            "On the CPU it needs a C++ compiler: install g++, or name one in the CXX variable.",
            stacklevel=2,
        )
        return False
    return True
