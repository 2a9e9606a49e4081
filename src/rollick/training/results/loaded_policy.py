"""A trained agent as a function for the bare simulator."""

import math
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from rollick._core.exploration import ExplorationType, set_exploration_type
from rollick._core.keys import Key, Path, join, nest_several, path_of
from rollick.data import TensorSpec
from rollick.envs._engine.runner import PolicyRunner
from rollick.envs.libs._masks import MASK
from rollick.training.agent.policy import Agent
from rollick.training.agent.specs import Member, dotted

_MOST_RECORDED_SIZES = 8  # a caller whose batches keep changing in size would gain nothing from more


class ForSimulator(nn.Module):
    """An agent with plain positional inputs, which numbers choices as the simulator does: maybe not from 0.

    It takes each observation and then any memory, and returns each part of the action and then any memory.
    """

    _is_pure = True

    def __init__(self, agent: Agent, stochastic: bool = False) -> None:
        super().__init__()
        self.agent = agent
        self.exploration = ExplorationType.RANDOM if stochastic else ExplorationType.DETERMINISTIC
        self.starts = [
            [torch.tensor(spec._start) if spec._start else None for spec in specs.values()]
            for specs in (agent.specs.observations, agent.specs.actions)
        ]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        pairs = zip(inputs, self.starts[0], strict=False)
        observations = [seen if start is None else seen - start for seen, start in pairs]
        memory = inputs[-1] if self.agent.memory_size else None
        with set_exploration_type(self.exploration, thread_local=True):
            actions, memory = self.agent(observations, memory)
        pairs = zip(actions, self.starts[1], strict=True)
        actions = [action if start is None else action + start for action, start in pairs]
        return tuple(actions) if memory is None else (*actions, memory)


class LoadedPolicy:
    """A trained policy, as a function from an env's raw observation to an action. `load` returns one.

    Call it with one observation or a batch. An observation is an array, a number or a tensor, or if it has parts a
    dict, a tuple or a TensorDict of those. Tensors give a tensor. Anything else gives what Gymnasium takes: an
    array, or an int for a single choice. An action of several parts is a dict or a tuple of those.

    A team's policy takes a dict of observations by the agents' names, and gives a dict of actions. A list of
    observations gives a list.
    """

    def __init__(self, agent: Agent, stochastic: bool = False) -> None:
        self._agent, self._specs = agent, agent.specs
        self._policy = ForSimulator(agent, stochastic)
        self._dtypes = {key: spec.zero().numpy().dtype for key, spec in self._specs.observations.items()}
        self._memory: np.ndarray | None = None
        inputs = len(self._specs.observations) + bool(agent.memory_size)
        outputs = len(self._specs.actions) + bool(agent.memory_size)
        self._in_keys: list[Key] = [f"input_{at}" for at in range(inputs)]
        module = TensorDictModule(self._policy, self._in_keys, [f"output_{at}" for at in range(outputs)])
        self._runner, self._lock = PolicyRunner(module), threading.Lock()
        self._recorded_sizes: set[int] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        stochastic = self._policy.exploration == ExplorationType.RANDOM
        return LoadedPolicy, (self._agent, stochastic), {"_memory": self._memory}

    def __repr__(self) -> str:
        return f"<LoadedPolicy of {self._agent.settings.algorithm}: {self._specs.outline()}>"

    def reset(self, rows: Any = None) -> None:
        """Forget the earlier pictures and the recurrent state, because a new episode starts.

        Args:
            rows: For a batch of envs, a flag for each one that starts a new episode. By default, all do.
        """
        if rows is None or self._memory is None:
            self._memory = None
        else:
            self._memory = np.where(_as_array(rows).reshape(-1), np.float32(0), self._memory.T).T

    def __call__(self, observation: Any) -> Any:
        if self._specs.team:
            return self._for_team(observation)
        inputs, batch, device = self._read(observation)
        return self._written(self._act(inputs), batch, device, self._specs.action_form)

    def _for_team(self, observations: Any) -> Any:
        """Act for the agents that are given. The others are out of the game, and show zeros."""
        team = {member.name: (at, member) for at, member in enumerate(self._specs.team)}
        is_listed = isinstance(observations, (list, tuple)) and len(observations) == len(team)
        given = dict(zip(team, observations, strict=True)) if is_listed else observations
        if not isinstance(given, Mapping) or not set(map(str, given)) <= team.keys():
            found = list(given) if isinstance(given, Mapping) else f"a {type(given).__name__}"
            raise ValueError(
                f"This policy takes a dict with an observation for any of {list(team)}, and got {found}."
            )
        if not given:
            return {}
        read = {name: self._read(seen, team[str(name)][1]) for name, seen in given.items()}
        first, batch, device = next(iter(read.values()))
        inputs = [np.zeros((len(each), len(team), *each.shape[1:]), each.dtype) for each in first]
        if MASK in self._dtypes:
            inputs[list(self._dtypes).index(MASK)][:] = True
        for name, (own, own_batch, _) in read.items():
            if own_batch != batch:
                raise ValueError(
                    f"The agents' observations have the batch shapes {batch} and {own_batch}. Give one."
                )
            for whole, part in zip(inputs, own, strict=True):
                whole[:, team[str(name)][0]] = part
        outputs, actions = self._act(inputs), {}
        for name in given:
            at, member = team[str(name)]
            actions[name] = self._written(
                [each[:, at] for each in outputs], batch, device, member.action_form, member
            )
        return list(actions.values()) if is_listed else actions

    def _read(
        self, observation: Any, member: Member | None = None
    ) -> tuple[list[np.ndarray], tuple[int, ...], torch.device | None]:
        """Return one agent's inputs as rows, with the batch shape and the device that they came in."""
        specs, inputs, batch, device = self._specs.observations, [], None, None
        is_unmasked = member is not None and not member.gives_mask
        keys = [key for key in specs if key != MASK or not is_unmasked]
        for key in specs:  # a mask that is added comes last
            shape = _own_shape(key, specs[key], member)
            part = _part(observation, key, keys) if key in keys else np.ones((*(batch or ()), *shape), bool)
            array, device = _as_array(part), device or (part.device if isinstance(part, Tensor) else None)
            if shape[-1:] == (1,) and array.shape == (batch or ()) + shape[:-1]:
                array = array[..., None]  # from a Box with no dimensions
            if batch is None:
                batch = array.shape[: max(0, array.ndim - len(shape))]
            if array.shape != batch + shape:
                raise ValueError(
                    f"This policy takes {key!r} of shape {shape}, after any batch dimensions, and got {array.shape}."
                )
            array = _cast(array, self._dtypes[key], key).reshape(math.prod(batch), *shape)
            if shape != specs[key].shape:
                array = np.pad(array, ((0, 0), (0, specs[key].shape[0] - shape[0])))
            inputs.append(array)
        assert batch is not None
        return inputs, batch, device

    def _written(
        self,
        outputs: Sequence[np.ndarray],
        batch: tuple[int, ...],
        device: torch.device | None,
        form: Any,
        member: Member | None = None,
    ) -> Any:
        """Return one agent's rows of actions as its simulator takes them."""
        actions = {}
        for (key, spec), action in zip(self._specs.actions.items(), outputs, strict=True):
            shape = _own_shape(key, spec, member)
            actions[key] = (action if shape == spec.shape else action[:, : shape[0]]).reshape(batch + shape)
        if device is not None:
            return nest_several({key: torch.from_numpy(action).to(device) for key, action in actions.items()})
        if form is None:
            return nest_several({key: _plain(action) for key, action in actions.items()})
        return _in_form(form, () if "dict" in form else ("action",), actions, batch)

    def _act(self, inputs: list[np.ndarray]) -> Sequence[np.ndarray]:
        rows, size = len(inputs[0]), self._agent.memory_size
        if not size:
            return self._run(inputs)
        if self._memory is None:
            self._memory = np.zeros((rows, *self._specs.team_shape, size), np.float32)
        if len(self._memory) != rows:
            raise ValueError(
                f"This policy remembers {len(self._memory)} episodes, and got {rows} rows. Call reset() first."
            )
        *actions, self._memory = self._run([*inputs, self._memory])
        return actions

    def _run(self, inputs: list[np.ndarray]) -> Sequence[np.ndarray]:
        rows = len(inputs[0])
        if self._agent.settings.capture and len(self._recorded_sizes) < _MOST_RECORDED_SIZES:
            self._recorded_sizes.add(rows)
        if rows in self._recorded_sizes:
            with self._lock:
                outputs = self._runner.replay(dict(zip(self._in_keys, inputs, strict=True)), (rows,))
            if outputs is not None:
                return list(outputs.values())
        with torch.no_grad():
            return [output.numpy() for output in self._policy(*map(torch.tensor, inputs))]


def _own_shape(key: Key, spec: TensorSpec, member: Member | None) -> tuple[int, ...]:
    width = None if member is None else member.widths.get(dotted(key))
    return tuple(spec.shape) if width is None else (width,)


def _as_array(value: Any) -> np.ndarray:
    return value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)


def _cast(array: np.ndarray, dtype: np.dtype, key: Key) -> np.ndarray:
    if array.dtype == dtype:
        return array
    cast = array.astype(dtype)
    if dtype.kind != "f" and not np.array_equal(cast, array):
        raise ValueError(f"This policy takes {key!r} as {dtype}, which cannot hold the values that it got.")
    return cast


def _part(observation: Any, key: Key, keys: Collection[Key]) -> Any:
    """Find one of the observations ``keys`` in what an env returned."""
    if len(keys) == 1 and not isinstance(observation, (Mapping, TensorDictBase)):
        is_whole = isinstance(key, str) or not isinstance(observation, tuple)
        if is_whole:
            return observation
    part = observation
    for depth, name in enumerate(path_of(key)):
        if isinstance(part, (Mapping, TensorDictBase)) and name in part:
            part = part[name]
        elif isinstance(part, (tuple, list)) and name.isdigit() and int(name) < len(part):
            part = part[int(name)]
        elif depth == 0 and name == "observation" != key:
            continue  # a tuple's parts go under that name
        else:
            raise ValueError(
                f"This policy reads {dotted(key)!r}, which the {type(observation).__name__} that it got lacks. "
                f"Give it a dict with {', '.join(repr(dotted(each)) for each in keys)}."
            )
    return part


def _plain(action: np.ndarray) -> Any:
    return int(action) if action.ndim == 0 and action.dtype.kind != "f" else action


def _in_form(
    form: Mapping[str, Any], path: Path, actions: dict[Key, np.ndarray], batch: tuple[int, ...]
) -> Any:
    """Return the action at ``path`` as its Gymnasium space holds it. See `EnvSpecs.action_form`."""
    if "dict" in form:
        return {name: _in_form(part, (*path, str(name)), actions, batch) for name, part in form["dict"]}
    key = join(path)
    if "shape" in form:
        action = actions[key].reshape((*batch, *form["shape"])).astype(form["dtype"], copy=False)
        return _plain(action) if form["dtype"] == "int64" else action
    if key in actions:  # a tuple of equal spaces is one tensor
        entries = np.moveaxis(actions[key], len(batch), 0)
        return tuple(
            _in_form(part, path, {key: entry}, batch)
            for part, entry in zip(form["tuple"], entries, strict=True)
        )
    return tuple(_in_form(part, (*path, str(at)), actions, batch) for at, part in enumerate(form["tuple"]))
