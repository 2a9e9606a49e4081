"""``rollick check``: whether an env keeps its specs and obeys its seed, and what an agent makes of it."""

import time
from collections.abc import Iterator

import numpy as np
import torch

from rollick._core.compat.tensordict import flatten
from rollick._core.keys import Key
from rollick._core.saving.generators import own_generators
from rollick.envs import EnvBase
from rollick.envs.checking import check_steps
from rollick.training.agent.policy import Agent
from rollick.training.agent.specs import PRIVATE, dotted, options_per_entry
from rollick.training.algorithms.base import fitting_algorithms
from rollick.training.envs.making import open_batch
from rollick.training.envs.reading import read_specs
from rollick.training.results.loading import untrained_agent
from rollick.training.settings.common import Settings

_STEPS = 200
_SECONDS_OF_TIMING = 1.0


def check_env(settings: Settings) -> Iterator[str]:
    """Yield each finding as it is made, and raise at the first fault."""
    name = settings.env
    with open_batch(settings, 1) as env:
        yield name
        for specs in (
            env.observation_spec_unbatched,
            env.full_action_spec_unbatched,
            env.full_reward_spec_unbatched,
        ):
            for key, spec in specs.items(include_nested=True, leaves_only=True):
                if not dotted(key).startswith(PRIVATE):
                    yield f"  {dotted(key)}: {spec!r}"

        try:
            with own_generators(0):
                env.set_seed(0)
                episodes = check_steps(env, _STEPS, check_finite=True)
        except AssertionError as error:
            raise ValueError(f"{name} breaks its specs: {error}") from None
        yield f"Specs: kept over {_STEPS} random steps, with {episodes} episode endings."

        if key := _first_difference(*(_seeded_rollout(env, seed=0, global_seed=other) for other in (0, 1))):
            raise ValueError(
                f"{name} ignores its seed: two rollouts from seed 0 differ in {key!r}. Draw from a "
                "generator that the seed sets (self.np_random in Gymnasium, one made in _set_seed here), "
                "and clear all state on reset."
            )
        yield "Seeding: the same seed gives the same rollout."

        steps, start = 0, time.perf_counter()
        while (seconds := time.perf_counter() - start) < _SECONDS_OF_TIMING:
            steps += env.rollout(_STEPS, break_when_any_done=False).numel()
        yield f"Speed: {steps / seconds:,.0f} steps a second, with random actions."

    try:
        agent = untrained_agent(settings, read_specs(settings))
    except ValueError as error:
        yield f"'rollick train' cannot use it. {error}"
        return
    team = ", ".join(member.name for member in agent.specs.team)
    yield f"Each of {team} sees:" if team else "The agent sees:"
    yield from (
        f"  {dotted(key)}: {_what_becomes_of(at, agent)}" for at, key in enumerate(agent.specs.observations)
    )
    masked = ", which keep to the env's mask" if agent.mask_key else ""
    yield f"Algorithms for its {agent.actions.kind} actions{masked}: {fitting_algorithms(agent.specs, settings)}."


def _what_becomes_of(position: int, agent: Agent) -> str:
    spec = agent.preprocessing.specs[position]
    if position in agent.preprocessing.pictures:
        return f"a picture, shrunk and stacked to {list(spec.shape)}, for a ConvNet"
    if position in agent.inputs.images:
        return "a stack of pictures as it is, for a ConvNet"
    size = agent.inputs.vectors[position].size
    return f"{size:,} number{'s' * (size != 1)}{', one-hot' * bool(options_per_entry(spec))}, for the MLP"


def _seeded_rollout(env: EnvBase, seed: int, global_seed: int) -> dict[Key, torch.Tensor]:
    # The global generators differ between rollouts, so that an env which leans on them is found out.
    with own_generators(global_seed):
        env.set_seed(seed)
        values = flatten(env.rollout(_STEPS, break_when_any_done=False))
    return {key: value for key, value in values.items() if not isinstance(value, np.ndarray)}


def _first_difference(ours: dict[Key, torch.Tensor], theirs: dict[Key, torch.Tensor]) -> Key | None:
    return next(
        (key for key in ours if not torch.equal(ours[key].nan_to_num(), theirs[key].nan_to_num())), None
    )
