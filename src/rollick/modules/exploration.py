"""Modules that follow a policy and make it explore. They act unless the exploration type says otherwise."""

import math
import warnings
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rollick._core.batch import trailing
from rollick._core.exploration import ExplorationType, exploration_type
from rollick._core.keys import Key, join, key_list, sibling
from rollick.data.specs import Composite, TensorSpec
from rollick.data.specs.discrete import Maskable
from rollick.modules._plans.flat_module import FlatModule, Rows, planned, spec_by_key
from rollick.modules._plans.step import Step
from rollick.modules.coefficients import WithCoefficients


class ScheduleError(ValueError, RuntimeError):
    """A schedule would not fall from its start to its end."""


class _Annealed(WithCoefficients, FlatModule):
    """Exploration whose amount falls linearly. The schedule is in buffers, so it is saved and synchronised."""

    rounding_error: Tensor

    def __init__(
        self,
        spec: TensorSpec | None,
        action_key: Key,
        name: str,
        start: float,
        end: float,
        steps: int,
        device: Any,
    ) -> None:
        if not 0 <= end <= start or not steps > 0:
            raise ScheduleError(
                f"{name} falls from {name}_init to {name}_end, which is at least 0, over annealing_num_steps "
                f"above 0. Got {start}, {end} and {steps}."
            )
        super().__init__()
        self.action_key = join(action_key)
        self.in_keys = self.out_keys = [self.action_key]
        self.spec = spec_by_key(spec, [self.action_key])
        self.action_spec = self.spec[self.action_key]
        self.annealing_num_steps = steps
        self._amount_name = name
        self._add_buffers(
            device, **{f"{name}_init": start, f"{name}_end": end, name: start}, rounding_error=0.0
        )

    def step(self, frames: int = 1) -> None:
        """Lower the amount of exploration by what its schedule gives for ``frames`` more frames.

        Nothing else moves the schedule, so call this after each batch, with the batch's number of frames.
        """
        if frames < 0:
            raise ValueError(f"A schedule cannot go back by {-frames} frames.")
        start, end, amount = (self.get_buffer(self._amount_name + suffix) for suffix in ("_init", "_end", ""))
        # Kahan's summation: one step of a long schedule is smaller than float32 can add to the amount.
        change = self.rounding_error.add(end - start, alpha=frames / self.annealing_num_steps)
        moved = amount + change
        torch.sub(change, moved - amount, out=self.rounding_error)
        torch.maximum(moved, end, out=amount)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # A state may come without it: TorchRL's do, and so do older ones.
        state_dict.setdefault(f"{prefix}rounding_error", torch.zeros_like(self.rounding_error))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "rounding_error"):  # as in an older pickle
            self.register_buffer("rounding_error", torch.zeros_like(self._amount()))

    def _add_buffers(self, device: Any, **numbers: float) -> None:
        for name, number in numbers.items():
            self.register_buffer(name, torch.tensor(float(number), device=device))

    def _amount(self) -> Tensor:
        return getattr(self, self._amount_name)

    def _within_spec(self, action: Tensor) -> Tensor:
        return action if self.action_spec is None else self.action_spec.project(action)

    def _require_spec(self, reason: str) -> None:
        if self.action_spec is None:
            raise RuntimeError(f"{type(self).__name__} {reason}, so give spec=env.action_spec.")


@planned
class EGreedyModule(_Annealed):
    """Epsilon-greedy exploration: with probability ``eps``, each row's action is replaced by a random one.

    Put it after the actor in a ``TensorDictSequential``. It acts under ``ExplorationType.RANDOM`` and where
    no exploration type is set.

    Args:
        spec: The action spec of one env, from which the random actions are drawn.
        eps_init: The first value of ``eps``.
        eps_end: The value to which ``eps`` falls linearly, and at which it stays.
        annealing_num_steps: How many frames the fall takes, as counted by `step`.
        action_key: The key of the action, which is read and replaced.
        action_mask_key: The key of a boolean mask of the allowed actions. By default all are allowed.
        device: Where the schedule's buffers are kept, which should be where the actions are.
    """

    def __init__(
        self,
        spec: TensorSpec,
        eps_init: float = 1.0,
        eps_end: float = 0.1,
        annealing_num_steps: int = 1000,
        *,
        action_key: Key = "action",
        action_mask_key: Key | None = None,
        device: Any = None,
    ) -> None:
        super().__init__(spec, action_key, "eps", eps_init, eps_end, annealing_num_steps, device)
        self._require_spec("draws its random actions from a spec")
        if action_mask_key is not None and not isinstance(self.action_spec, Maskable):
            raise ValueError(f"An action mask needs a discrete spec, not {self.action_spec!r}.")
        self.action_mask_key = action_mask_key
        self.in_keys = [self.action_key, *key_list(action_mask_key)]

    def compute(self, rows: Rows, action: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the action that is taken."""
        if not _explores():
            return action
        spec, shape = self.action_spec, action.shape
        extra = len(shape) - len(spec.shape)
        if extra < 0 or shape[extra:] != spec.shape:
            raise ValueError(
                f"An action of shape {tuple(shape)} does not end in the shape of its spec, {spec!r}. "
                "Give the spec of one env: env.action_spec_unbatched."
            )
        explores = torch.rand((*rows, *[1] * (len(shape) - len(rows))), device=action.device) < self._amount()
        if self.action_mask_key is None:
            random = spec._draw(shape, None)
        else:
            random = spec._draw_allowed(shape, None, self.required(mask, self.action_mask_key))
        return torch.where(explores, random.to(action), action)


@planned
class AdditiveGaussianModule(_Annealed):
    """Explores by adding Gaussian noise to the action: ``action + sigma * Normal(mean, std)``.

    Put it after the actor in a ``TensorDictSequential``. It acts under ``ExplorationType.RANDOM`` and where
    no exploration type is set.

    Args:
        spec: The action's spec. If it is given, the noisy action is projected into it.
        sigma_init: The first value of ``sigma``.
        sigma_end: The value to which ``sigma`` falls linearly, and at which it stays.
        annealing_num_steps: How many frames the fall takes, as counted by `step`.
        mean: The mean of the noise, before ``sigma`` scales it.
        std: The standard deviation of the noise, before ``sigma`` scales it.
        action_key: The key of the action, which is read and replaced.
        safe: Raise an error if there is no ``spec``. With one, the action is projected in any case.
        device: Where the schedule's buffers are kept, which should be where the actions are.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        spec: TensorSpec | None = None,
        sigma_init: float = 1.0,
        sigma_end: float = 0.1,
        annealing_num_steps: int = 1000,
        mean: float = 0.0,
        std: float = 1.0,
        *,
        action_key: Key = "action",
        safe: bool = False,
        device: Any = None,
    ) -> None:
        super().__init__(spec, action_key, "sigma", sigma_init, sigma_end, annealing_num_steps, device)
        if safe:
            self._require_spec("with safe=True projects the action into its spec")
        self._add_buffers(device, mean=mean, std=std)

    def compute(self, rows: Rows, action: Tensor) -> Tensor:
        """Return the noisy action."""
        if not _explores():
            return action
        noise = torch.randn_like(action) * self.std + self.mean
        return self._within_spec(torch.addcmul(action, noise, self._amount()))


@planned
class OrnsteinUhlenbeckProcessModule(_Annealed):
    """Explores by adding ``eps`` times noise that is correlated in time, as in DDPG.

    At each step, ``noise += theta * (mu - noise) * dt + sigma * sqrt(dt) * randn``. The noise is carried in
    the data, beside the action. Put it after the actor in a ``TensorDictSequential``. It acts under
    ``ExplorationType.RANDOM`` and where no exploration type is set.

    Args:
        spec: The action's spec, into which the noisy action is projected. None needs ``safe=False``.
        eps_init: The first value of ``eps``.
        eps_end: The value to which ``eps`` falls linearly, and at which it stays.
        annealing_num_steps: How many frames the fall takes, as counted by `step`.
        theta: How strongly the noise is pulled towards ``mu``.
        mu: The mean to which the noise returns.
        sigma: The scale of the random part.
        dt: The length of a step, in the process's own time.
        x0: The noise at the start of an episode. The default is 0.
        sigma_min: If given, ``sigma`` falls linearly to this within each episode.
        n_steps_annealing: How many of an episode's steps the fall to ``sigma_min`` takes.
        action_key: The key of the action, which is read and replaced.
        is_init_key: The flag of an episode's first step, which `InitTracker` adds to an env. Without it, the
            module warns that the noise may carry over between episodes.
        safe: Raise an error if there is no ``spec``. With one, the action is projected in any case.
        device: Where the schedule's buffers are kept, which should be where the actions are.
    """

    def __init__(
        self,
        spec: TensorSpec | None,
        eps_init: float = 1.0,
        eps_end: float = 0.1,
        annealing_num_steps: int = 1000,
        theta: float = 0.15,
        mu: float = 0.0,
        sigma: float = 0.2,
        dt: float = 0.01,
        x0: Any = None,
        sigma_min: float | None = None,
        n_steps_annealing: int = 1000,
        *,
        action_key: Key = "action",
        is_init_key: Key = "is_init",
        safe: bool = True,
        device: Any = None,
    ) -> None:
        super().__init__(spec, action_key, "eps", eps_init, eps_end, annealing_num_steps, device)
        if safe:
            self._require_spec("with safe=True projects the action into its spec")
        self.theta, self.mu, self.sigma, self.dt = theta, mu, sigma, dt
        self.x0 = None if x0 is None else torch.as_tensor(x0)
        self.sigma_min, self.n_steps_annealing = sigma_min, n_steps_annealing
        self.is_init_key = join(is_init_key)
        state_keys = [sibling(self.action_key, name) for name in ("_ou_prev_noise", "_ou_steps")]
        self.out_keys = [self.action_key, *state_keys]
        self.optional_keys = [self.is_init_key, *state_keys]

    def compute(
        self, rows: Rows, action: Tensor, is_init: Tensor | None, drift: Tensor | None, steps: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return the noisy action, how far the noise has drifted from ``x0``, and the episode's step count."""
        if not _explores():
            return action, None, None
        if is_init is None:
            warnings.warn(
                f"The data has no {self.is_init_key!r}, so the Ornstein-Uhlenbeck noise may carry over from one "
                "episode to the next. Append InitTracker() to the env.",
                stacklevel=2,
            )
        if drift is None or steps is None:
            drift, steps = torch.zeros_like(action), action.new_zeros(rows, dtype=torch.int64)
        elif is_init is not None:
            drift = drift.masked_fill(trailing(is_init.squeeze(-1), drift.ndim), 0)
            steps = steps.masked_fill(trailing(is_init.squeeze(-1), steps.ndim), 0)
        sigma: float | Tensor = self.sigma
        if self.sigma_min is not None:
            fall = (self.sigma - self.sigma_min) / self.n_steps_annealing
            sigma = trailing((self.sigma - fall * steps).clamp_min(self.sigma_min), action.ndim).to(
                action.dtype
            )
        start = 0.0 if self.x0 is None else self.x0.to(action)
        pull = self.theta * self.dt * (self.mu - start - drift)
        drift = drift + pull + sigma * math.sqrt(self.dt) * torch.randn_like(action)
        noise = drift if self.x0 is None else drift + start
        return self._within_spec(torch.addcmul(action, noise, self._amount())), drift, steps + 1


class RandomPolicy:
    """A policy that ignores its observations, and draws each action from a spec.

    Args:
        action_spec: The env's action spec, with its batch dimensions, or a `Composite` of such specs.
        action_key: The key of the action. A `Composite` uses its own keys instead.
    """

    def __init__(self, action_spec: TensorSpec, action_key: Key = "action") -> None:
        if not isinstance(action_spec, TensorSpec):
            raise TypeError(f"RandomPolicy needs a spec, such as env.action_spec, not {action_spec!r}.")
        self.action_spec, self.action_key = action_spec, join(action_key)
        leaves = (
            action_spec.items(include_nested=True, leaves_only=True)
            if isinstance(action_spec, Composite)
            else None
        )
        self._leaves = {self.action_key: action_spec} if leaves is None else dict(leaves)
        self.in_keys: list[Key] = []
        self.out_keys = [key for key, spec in self._leaves.items() if spec is not None]

    def __call__(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Write random actions to ``tensordict``, and return it."""
        if isinstance(self.action_spec, Composite):
            return tensordict.update(self.action_spec.rand())
        return tensordict.set(self.action_key, self.action_spec.rand())

    def _drawn_specs(self) -> dict[Key, TensorSpec]:
        """What it draws from, so that a rollout can do so for many steps at once."""
        return {key: self._leaves[key] for key in self.out_keys}

    def _plan_steps(self) -> list[Step]:
        return [Step(self, self._leaves[key].rand, [], [key]) for key in self.out_keys]


def _explores() -> bool:
    mode = exploration_type()
    return mode is None or mode is ExplorationType.RANDOM
