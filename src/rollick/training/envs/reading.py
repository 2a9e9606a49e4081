"""What an agent may see of an env, and what it must choose."""

import warnings
from typing import Any

from rollick._core.keys import Key
from rollick.data import MultiOneHot
from rollick.envs import Compose, EnvBase, GymWrapper, InitTracker, RewardSum, StepCounter, TransformedEnv
from rollick.training.agent.specs import EnvSpecs, describe, form_of, rebuild
from rollick.training.envs.making import make_env
from rollick.training.envs.teams import team_of
from rollick.training.settings.common import Settings

# What StepCounter, RewardSum and InitTracker add is about the episode, and is not the world's to show.
_COUNTERS = {"step_count": StepCounter, "episode_reward": RewardSum, "is_init": InitTracker}


def read_specs(settings: Settings) -> EnvSpecs:
    """Return the specs of the run's env, and warn of each observation that no network can read."""
    with make_env(settings) as env:
        _require_no_own_statistics(env, settings)
        for key, spec in env.observation_spec_unbatched.items(include_nested=True, leaves_only=True):
            if spec.dtype is None:
                warnings.warn(
                    f"The agent does not see the observation {key!r}, which holds text or other objects. "
                    "Wrap the env so that it encodes it as numbers, or leaves it out.",
                    stacklevel=2,
                )
        return specs_of(env, settings)


def require_same_specs(specs: EnvSpecs, settings: Settings) -> None:
    """Raise unless the env that ``settings`` name can run a policy that was trained for ``specs``."""
    with make_env(settings) as env:
        found = specs_of(env, settings).outline()
    if found != specs.outline():
        raise ValueError(f"The env has changed: it had {specs.outline()} in training, and now has {found}.")


def specs_of(env: EnvBase, settings: Settings) -> EnvSpecs:
    """Read the specs of an env, which may be a batch."""
    if (team := team_of(env)) is not None:
        return team.specs
    actions = dict(env.full_action_spec_unbatched.items(include_nested=True, leaves_only=True))
    rewards = {
        key: tuple(spec.shape)
        for key, spec in env.full_reward_spec_unbatched.items(include_nested=True, leaves_only=True)
    }
    if rewards != {"reward": (1,)}:
        raise ValueError(
            f"The algorithms need one number under 'reward', and this env has {rewards}. Wrap it so that it has "
            "one, or if it is a team's, give it a group_map as PettingZooWrapper has."
        )
    observations = {
        key: spec
        for key, spec in env.observation_spec_unbatched.items(include_nested=True, leaves_only=True)
        if spec.dtype is not None and not _is_counter(key, env, settings)
    }
    if not observations or not actions or any(spec.dtype is None for spec in actions.values()):
        raise ValueError(
            "The algorithms need an action and at least one observation made of numbers, and this env's "
            "are Python objects. Wrap it so that it encodes them."
        )
    for key, spec in actions.items():
        if isinstance(spec, MultiOneHot):
            raise ValueError(
                f"The action {key!r} is a MultiOneHot, which the algorithms do not take. "
                f"Have the env take one index for each choice, as MultiCategorical({list(spec.nvec)})."
            )
    unbatched = [
        {key: rebuild(describe(spec)) for key, spec in specs.items()} for specs in (observations, actions)
    ]
    return EnvSpecs(unbatched[0], unbatched[1], _action_form(env))


def _require_no_own_statistics(env: EnvBase, settings: Settings) -> None:
    normalized = env._running_statistics()
    if "observation" in normalized:
        fault = (
            f"{settings.env} standardises its observations by running statistics of its own. Evaluation and a saved "
            "policy would not have them, and so would act wrongly. Take that wrapper off, and use "
            "--normalize-observations."
        )
        if not settings.rules.allows_env_statistics:
            raise ValueError(fault)
        warnings.warn(fault, stacklevel=2)
    if "reward" in normalized:
        warnings.warn(
            f"{settings.env} scales its rewards by running statistics of its own, so the returns that are reported "
            "are not the task's. Take that wrapper off, and use --normalize-rewards or --reward-scale.",
            stacklevel=2,
        )


def _is_counter(key: Key, env: EnvBase, settings: Settings) -> bool:
    """Tell whether a transform adds ``key``, as far as can be seen from outside."""
    if key not in _COUNTERS or settings.rules.hides_counters_by_name:
        return key in _COUNTERS
    while isinstance(env, TransformedEnv):
        transforms = env.transform if isinstance(env.transform, Compose) else [env.transform]
        if any(isinstance(transform, _COUNTERS[str(key)]) for transform in transforms):
            return True
        env = env.base_env
    return bool(env.batch_size) and not isinstance(env, GymWrapper)  # a batch's rows may have the transform


def _action_form(env: EnvBase) -> dict[str, Any] | None:
    while isinstance(env, TransformedEnv) and env.full_action_spec == env.base_env.full_action_spec:
        env = env.base_env
    if not isinstance(env, GymWrapper):
        return None
    return form_of(env.single_action_space if env.batch_size else env.action_space)
