"""What every estimator module does: read a batch, call its critic, and write the results back."""

from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase, dispatch
from tensordict.nn import skip_existing as skips_existing
from torch import Tensor, nn

from rollick._core.batch import Batch, sequence_breaks, trailing
from rollick._core.compat.tensordict import Values, write
from rollick._core.keys import Key, join, key_list
from rollick.modules.coefficients import WithCoefficients
from rollick.objectives._networks.sequences import NextSteps, pick, spliced, window_ends, with_restarts
from rollick.objectives.functional import standardized
from rollick.objectives.keys import refuse_observations, renamed
from rollick.objectives.value.critic import StateCritic
from rollick.objectives.value.scan import Rate


@dataclass(frozen=True)
class EstimatorKeys:
    """Where an estimator reads and writes. The reward and the flags are read under ``"next"``."""

    advantage: Key = "advantage"
    value_target: Key = "value_target"
    value: Key = "state_value"
    reward: Key = "reward"
    done: Key = "done"
    terminated: Key = "terminated"
    steps_to_next_obs: Key = "steps_to_next_obs"


@dataclass(frozen=True)
class Transitions:
    """A batch's steps, as the functions in ``value.functional`` take them."""

    gamma: Tensor
    reward: Tensor
    done: Tensor
    terminated: Tensor
    stops: Tensor
    """Where a sum over time stops: at ``done``, and wherever else the next row is not the next step."""
    time_dim: int


class ValueEstimator(WithCoefficients, TensorDictModuleBase):
    """The base of the return estimators, which write ``"advantage"`` and ``"value_target"`` into steps.

    Args:
        gamma: The discount, raised to the power ``"steps_to_next_obs"`` where the batch has that key.
        value_network: A critic that writes ``"state_value"``, or None if the batch holds that key already,
            both at the root and under ``"next"``.
        differentiable: Let gradients reach the rewards, the observations and the ``params`` of a call. The
            critic's own weights never get one.
        shifted: Call the critic once rather than twice. The steps must be consecutive in time.
        skip_existing: Use the values that the batch already holds, rather than call the critic. By default,
            tensordict's ``set_skip_existing`` decides.
        time_dim: Which batch dimension is time. The default is the one named ``"time"``, or else the last.
        device: Where ``gamma`` and the other coefficients are kept.
        vectorized: Accepted for TorchRL's sake, and changes nothing.
        deactivate_vmap: Accepted for TorchRL's sake. No estimator uses vmap here.
    """

    gamma: Tensor
    lmbda: Tensor
    value_network: nn.Module | None
    average_rewards = False
    _needs_time = True

    def __init__(
        self,
        *,
        gamma: Rate,
        value_network: nn.Module | None,
        differentiable: bool = False,
        shifted: bool = False,
        skip_existing: bool | None = None,
        time_dim: int | None = None,
        device: torch.device | str | None = None,
        vectorized: bool | None = None,
        deactivate_vmap: bool = False,
    ) -> None:
        super().__init__()
        # Not a submodule: the critic's weights belong to its loss, and are saved and optimised there.
        object.__setattr__(self, "value_network", value_network)
        self.differentiable = differentiable
        self.shifted = shifted
        self.skip_existing = skip_existing
        self.time_dim = time_dim
        self._rounding: dict[str, float] = {}
        self._register_rate("gamma", gamma, device)
        self.tensor_keys = EstimatorKeys()

    def set_keys(self, **keys: Key | None) -> None:
        """Rename entries that the estimator reads and writes, as in ``set_keys(reward=("agents", "reward"))``.

        Args:
            **keys: The new key for any field of ``tensor_keys``, or None for its default. The reward and the
                done flags are looked up under ``"next"``, so leave that out of their keys.
        """
        self.tensor_keys = renamed(self.tensor_keys, keys, self, KeyError)

    @property
    def in_keys(self) -> list[Key]:
        """The entries that a call reads."""
        return self._keys_read()

    def _keys_read(self) -> list[Key]:
        keys = self.tensor_keys
        inputs = key_list(getattr(self.value_network, "in_keys", keys.value))
        return inputs + [join("next", key) for key in (keys.reward, keys.done, keys.terminated, *inputs)]

    @property
    def out_keys(self) -> list[Key]:
        """The entries that a call is for. It also writes the critic's values."""
        return [self.tensor_keys.advantage, self.tensor_keys.value_target]

    @dispatch
    def forward(
        self,
        tensordict: TensorDictBase,
        *,
        params: TensorDictBase | None = None,
        target_params: TensorDictBase | None = None,
        time_dim: int | None = None,
    ) -> TensorDictBase:
        """Write the advantages, the value targets and the critic's values into the steps, and return those.

        Args:
            tensordict: The steps. All estimators but `TD0Estimator` need them in their order in time.
            params: Weights for the critic to use in place of its own, as a TensorDict.
            target_params: Weights with which it values the next observations, such as a target network's. By
                default they are the same, without a gradient.
            time_dim: Which batch dimension is time, if not the estimator's own ``time_dim``.
        """
        batch = Batch.of(tensordict)
        estimates = self.estimate(batch, params=params, target_params=target_params, time_dim=time_dim)
        write(tensordict, estimates, batch.groups)
        return tensordict

    def estimate(
        self,
        batch: Batch,
        *,
        params: TensorDictBase | None = None,
        target_params: TensorDictBase | None = None,
        time_dim: int | None = None,
    ) -> dict[Key, Tensor]:
        """Return what `forward` writes, as a plain dict.

        Args:
            batch: The steps in the flat form that the trainer uses. They stay as they are.
            params: Weights for the critic to use in place of its own, as a TensorDict.
            target_params: Weights with which it values the next observations, such as a target network's. By
                default they are the same, without a gradient.
            time_dim: Which batch dimension is time, if not the estimator's own ``time_dim``.
        """
        keys, batch = self.tensor_keys, self._timed(batch, time_dim)
        refuse_observations(batch, [keys.advantage, keys.value_target, keys.steps_to_next_obs], self)
        with nullcontext() if self.differentiable else torch.no_grad():
            steps = self._transitions(batch)
            value, next_value = self._critic_values(batch, params, target_params)
            advantage, target = self._advantage_and_target(steps, value, next_value)
        entries = {keys.value: value, join("next", keys.value): next_value}
        if self.average_rewards:
            entries[join("next", keys.reward)] = steps.reward
        return entries | {keys.advantage: advantage, keys.value_target: target}

    def value_estimate(
        self,
        tensordict: TensorDictBase,
        *,
        target_params: TensorDictBase | None = None,
        next_value: Tensor | None = None,
        time_dim: int | None = None,
    ) -> Tensor:
        """Return the value target alone.

        Args:
            tensordict: The steps, which stay as they are.
            target_params: Weights with which the critic values the next observations, in place of its own.
            next_value: The values of the next observations. If they are given, the critic is not called, so
                `GAE` and `VTrace` need ``"state_value"`` in the steps.
            time_dim: Which batch dimension is time, if not the estimator's own ``time_dim``.
        """
        batch, keys = Batch.of(tensordict), self.tensor_keys
        if next_value is None:
            return self.estimate(batch, target_params=target_params, time_dim=time_dim)[keys.value_target]
        return self.target(self._timed(batch, time_dim), next_value, value=batch.get(keys.value))

    def target(
        self, values: Batch | Values, next_value: Tensor, time_dim: int = 0, value: Tensor | None = None
    ) -> Tensor:
        """Return the value target from values that you already have, without calling the critic.

        Args:
            values: The steps, as a flat batch or as a dict from each nested key to its tensor.
            next_value: The value of each step's next observation, in the reward's shape.
            time_dim: For a dict, which dimension is time, counted from 0. A flat batch knows its own.
            value: The value of each step's own observation, which `GAE` and `VTrace` need.
        """
        batch = (
            values
            if isinstance(values, Batch)
            else Batch(values, next_value.shape[: time_dim + 1], {}, time_dim)
        )
        return self._target(self._transitions(batch), next_value, value)

    def _target(self, steps: Transitions, next_value: Tensor, value: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _advantage_and_target(
        self, steps: Transitions, value: Tensor, next_value: Tensor
    ) -> tuple[Tensor, Tensor]:
        target = self._target(steps, next_value, value)
        if value.shape != target.shape:
            raise RuntimeError(
                f"The values have shape {list(value.shape)}, and the rewards {list(target.shape)}."
            )
        return target - value, target

    def _timed(self, batch: Batch, time_dim: int | None) -> Batch:
        """Return ``batch`` with the time dimension that the call or the estimator names, if either does."""
        ndim = len(batch.size)
        time_dim = self.time_dim if time_dim is None else time_dim
        if time_dim is None:
            return batch
        if not -ndim <= time_dim < ndim:
            raise IndexError(f"time_dim is {time_dim}, but the batch size is {list(batch.size)}.")
        return Batch(batch.values, batch.size, batch.groups, time_dim)

    def _transitions(self, batch: Batch) -> Transitions:
        if not batch.size and self._needs_time:
            raise RuntimeError(
                f"{type(self).__name__} needs a batch size that has a time dimension, [*batch, T]."
            )
        keys = self.tensor_keys
        reward = batch[join("next", keys.reward)]
        if self.average_rewards:
            reward = standardized(reward, 1e-5)
        terminated = batch.get(join("next", keys.terminated))
        if terminated is None or self._needs_time:
            done = _for_each_agent(batch[join("next", keys.done)], reward)
            terminated = done if terminated is None else _for_each_agent(terminated, reward)
        else:
            done = terminated = _for_each_agent(terminated, reward)
        breaks = sequence_breaks(batch) if self._needs_time else None
        stops = done if breaks is None else done.bool() | trailing(breaks, done.ndim)
        gamma = self._rate("gamma", reward)
        window = batch.get(keys.steps_to_next_obs)
        if window is not None:
            gamma = gamma ** trailing(window, reward.ndim).expand_as(reward)
        return Transitions(gamma, reward, done, terminated, stops, batch.time_dim)

    def _critic_values(
        self, batch: Batch, params: TensorDictBase | None, target_params: TensorDictBase | None
    ) -> tuple[Tensor, Tensor]:
        """Return the value of each step's observation, and that of the next."""
        network, key = self.value_network, self.tensor_keys.value
        next_key = join("next", key)
        skip = network is None or (skips_existing() if self.skip_existing is None else self.skip_existing)
        if skip and key in batch and next_key in batch:
            return batch[key], batch[next_key]
        if network is None:
            raise ValueError(f"With no value_network, the batch must hold {key!r} and {next_key!r}.")
        critic = StateCritic(network, key, batch, is_consecutive=self._needs_time or self.shifted)
        refuse_observations(batch, [key] if key in critic.in_keys else [], self)
        batch = with_restarts(batch) if critic.reads_sequences else batch
        if target_params is None and params is not None:
            target_params = params.detach()
        next_steps = self._next_steps(batch, critic)
        outputs = critic(next_steps.batch, target_params)
        if skip and key in batch:
            value = batch[key]
        elif next_steps.position is not None and target_params is None:
            value = pick(outputs, next_steps.position - 1, batch.time_dim)  # spliced, so it has the steps too
        else:
            value = critic(batch, params)
        return value, next_steps.pick(outputs)

    def _next_steps(self, batch: Batch, critic: StateCritic) -> NextSteps:
        after, window = critic.next_inputs(batch.values), batch.get(self.tensor_keys.steps_to_next_obs)
        if critic.reads_sequences and window is not None:
            return window_ends(batch, after, window, critic.state_keys)
        can_shift = (
            batch.size and window is None and all(isinstance(entry, Tensor) for entry in after.values())
        )
        if critic.reads_sequences or (self.shifted and can_shift):
            return spliced(batch, after, self.tensor_keys.done, critic.state_keys)
        return NextSteps(batch.holding(after))

    def _set_coefficient(self, name: str, number: float) -> None:
        if name in ("gamma", "lmbda") and not 0 <= number <= 1:
            raise ValueError(f"{name} lies between 0 and 1, and {number} does not.")
        super()._set_coefficient(name, number)
        self._rounding[name] = (
            number - float(np.float32(number)) if getattr(self, name).dtype == torch.float32 else 0.0
        )

    def _register_rate(self, name: str, rate: Rate, device: torch.device | str | None) -> None:
        if isinstance(rate, nn.Parameter):
            self.register_parameter(name, rate)
        elif isinstance(rate, Tensor):
            self.register_buffer(name, rate.to(device))
        else:
            self.register_buffer(name, torch.empty((), device=device))
            self._set_coefficient(name, float(rate))

    def _rate(self, name: str, reward: Tensor) -> Tensor:
        """Return gamma or λ. Not every device has float64, so what float32 drops is kept aside."""
        rate = getattr(self, name)
        return rate.double() + self._rounding.get(name, 0.0) if reward.dtype == torch.float64 else rate


def _for_each_agent(flag: Tensor, reward: Tensor) -> Tensor:
    """Let a flag of shape ``[*batch, 1]`` serve rewards of shape ``[*batch, agents, channels]``."""
    if flag.ndim < reward.ndim and flag.ndim > 1 and flag.shape == (*reward.shape[: flag.ndim - 1], 1):
        return trailing(flag, reward.ndim).expand_as(reward)
    return flag
