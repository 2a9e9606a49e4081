"""An agent in an env, for training and evaluation alike.

All that is added to the env's steps has a private key, and the actor works on names of its own. So no key of
the env can clash with either.
"""

import copy
import warnings
from collections.abc import Sequence

from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import Tensor, nn

from rollick._core import arrays
from rollick._core.arrays import Array
from rollick._core.keys import Key
from rollick._core.layout import Frame, Layout
from rollick.data import Unbounded
from rollick.envs import (
    Compose,
    EnvBase,
    InitTracker,
    RewardSum,
    StepCounter,
    TensorDictPrimer,
    Transform,
    TransformedEnv,
)
from rollick.envs._engine.spec_set import SpecSet
from rollick.modules._plans.plan import plan_of
from rollick.training.agent.policy import STATE, Agent
from rollick.training.agent.preprocessing import Preprocessing
from rollick.training.agent.specs import PRIVATE
from rollick.training.envs.info import InfoCounter

RETURN, LENGTH = f"{PRIVATE}return", f"{PRIVATE}length"
RECURRENT_KEYS = (STATE, "is_init")


def private(name: str) -> str:
    """Return the key in an env's steps of what the agent calls ``name``."""
    return PRIVATE + name


def observation_names(agent: Agent) -> list[str]:
    """Return each observation's one name in batches, buffers and updates."""
    return [f"observation_{position}" for position in range(len(agent.specs.observations))]


def observation_keys(agent: Agent) -> list[Key]:
    """Return where an env's steps hold each observation, once it is preprocessed."""
    changed = agent.preprocessing.pictures | agent.preprocessing.numbers
    pairs = enumerate(zip(agent.specs.observations, observation_names(agent), strict=True))
    return [private(name) if position in changed else key for position, (key, name) in pairs]


class EnvWrapper:
    """Adds to a batch of envs what an agent needs. It holds no weights, so it is cheap to send to a worker."""

    def __init__(self, agent: Agent, max_steps: int | None = None, info_keys: Sequence[str] = ()) -> None:
        self.keys = list(agent.specs.observations), observation_keys(agent)
        self.preprocessing = copy.deepcopy(agent.preprocessing).cpu()
        self.team_shape = agent.specs.team_shape
        self.state_size, self.max_steps, self.info_keys = agent.state_size, max_steps, info_keys

    def __call__(self, env: EnvBase) -> TransformedEnv:
        transforms = [
            RewardSum([env.reward_key], [RETURN]),
            InfoCounter(env, self.info_keys, self.max_steps, LENGTH)
            if self.info_keys
            else StepCounter(self.max_steps, step_count_key=LENGTH),
        ]
        if self.keys[0] != self.keys[1]:
            transforms.append(_Preprocess(*self.keys, copy.deepcopy(self.preprocessing), self.team_shape))
        if self.state_size:
            state = {private(STATE): Unbounded((1, self.state_size))}
            transforms += [InitTracker(private("is_init")), TensorDictPrimer(state, expand_specs=True)]
        return TransformedEnv(env, Compose(*transforms))


class _Preprocess(Transform):
    """Runs the agent's preprocessing once on each observation, since two steps hold it. The raw one stays."""

    _reads_frame = True

    def __init__(
        self,
        in_keys: list[Key],
        out_keys: list[Key],
        preprocessing: Preprocessing,
        team_shape: tuple[int, ...],
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.preprocessing, self.team_shape = preprocessing, team_shape

    def _transform_specs(self, specs: SpecSet) -> None:
        for in_key, out_key, spec in zip(self.in_keys, self.out_keys, self.preprocessing.specs, strict=True):
            if in_key != out_key:
                specs.observation[out_key] = spec.expand(*specs.batch_size, *self.team_shape, *spec.shape)

    def _reset_frame(self, request: Frame | None, fresh: Frame, layout: Layout) -> Frame:
        result = self._preprocessed(None, fresh)
        for position, cast in self.preprocessing.numbers.items():
            if cast.origin is None:
                _warn_if_rounded(
                    self.in_keys[position], fresh[self.in_keys[position]], result[self.out_keys[position]]
                )
        return result

    def _step_frame(self, frame: Frame, after: Frame, layout: Layout) -> Frame:
        return self._preprocessed(frame, after)

    def _preprocessed(self, before: Frame | None, frame: Frame) -> Frame:
        result = frame.copy()
        for position, cast in self.preprocessing.numbers.items():
            result[self.out_keys[position]] = cast(frame[self.in_keys[position]])
        for position, stack in self.preprocessing.pictures.items():
            raw, key = frame[self.in_keys[position]], self.out_keys[position]
            pictures = raw if isinstance(raw, Tensor) else arrays.to_tensor(raw)
            if stack.rows.device != pictures.device:
                stack.to(pictures.device)
            past = None if before is None else stack.past_of(arrays.like(before[key], pictures))
            result[key] = arrays.like(stack(pictures, past), raw)
        return result


def _warn_if_rounded(key: Key, raw: Array, rounded: Array) -> None:
    if arrays.any_true(abs(arrays.cast(rounded, arrays.dtype_of(raw)) - raw) > 0.25):
        warnings.warn(
            f"The observation {key!r} holds numbers too large for the networks' float32, so that different values "
            "become equal. Declare its true range in its space, or subtract its offset in the env.",
            stacklevel=1,
        )


class Acting(nn.Module):
    """The agent as a collector's policy.

    Args:
        agent: Whose actor chooses.
        exploration: A TensorDict module that may change the choice.
        recorded: What else the steps keep of the actor's outputs, each under its `private` key.
    """

    _is_pure = True

    def __init__(
        self, agent: Agent, exploration: TensorDictModuleBase | None = None, recorded: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self.agent, self.exploration = agent, exploration
        self._explore = None if exploration is None else plan_of(exploration)
        self._recorded: list[Key] = [*recorded, *([("next", STATE)] if agent.state_size else [])]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        count = len(self.agent.specs.observations)
        values = self.agent._decide(inputs[:count], dict(zip(RECURRENT_KEYS, inputs[count:], strict=False)))
        if self._explore is not None:
            values |= self._explore(values, inputs[0].shape[:1])
        return *self.agent.actions(values["action"]), *[values[key] for key in self._recorded]

    def as_policy(self) -> TensorDictModule:
        """Return it with the keys of an env that `EnvWrapper` has wrapped."""
        in_keys = observation_keys(self.agent) + [
            private(key) for key in RECURRENT_KEYS if self.agent.state_size
        ]
        recorded = [
            private(key) if isinstance(key, str) else ("next", private(key[1])) for key in self._recorded
        ]
        return TensorDictModule(self, in_keys, [*self.agent.specs.actions, *recorded])
