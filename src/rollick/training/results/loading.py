"""A trained agent, away from its training."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from rollick._core.saving.files import PathLike
from rollick._core.saving.generators import own_generators
from rollick.training.agent.networks import TooManyWeights, at_most_weights
from rollick.training.agent.policy import Agent
from rollick.training.agent.specs import EnvSpecs
from rollick.training.algorithms.base import make_agent
from rollick.training.results.loaded_policy import LoadedPolicy
from rollick.training.runs.folder import BEST_POLICY, CONFIG, POLICY, Run
from rollick.training.runs.migrations import SCALE
from rollick.training.runs.policy_file import read_policy
from rollick.training.settings.common import Settings


def load(
    run: PathLike,
    *,
    best: bool = False,
    stochastic: bool = False,
    trust: bool = False,
    encoder: Any = None,
    algorithm: Any = None,
) -> LoadedPolicy:
    """Load a run's policy, as a function from observation to action. No env is built, and nothing is unpickled.

    Args:
        run: The run's folder, or the `Run` that `train` returned.
        best: Take the policy that did best in an evaluation, rather than the latest. Only a run with
            ``eval_every`` keeps that.
        stochastic: Sample each action, rather than take the deterministic one. This is refused for algorithms that
            learn no distribution, such as DQN and TD3.
        trust: Allow the module of the run's own encoder or algorithm to be imported, if it has one.
        encoder: The encoder that the run was trained with, if that cannot be imported by name, such as a lambda.
        algorithm: The run's subclass of `Algorithm`, if that cannot be imported by name.

    Returns:
        A `LoadedPolicy`, which takes the env's raw observation and gives an action for that env. If it stacks
        pictures or is recurrent, call its ``reset()`` whenever an episode starts.

    Example:
        >>> import gymnasium
        >>> import rollick
        >>> run = rollick.train("ppo", "CartPole-v1", total_frames=256, eval_episodes=2, out="first")
        >>> policy = rollick.load("first")
        >>> env = gymnasium.make("CartPole-v1")
        >>> observation, _ = env.reset(seed=0)
        >>> policy(observation) in (0, 1)
        True
    """
    opened = Run(run)
    settings = opened._settings(trust, ["encoder"], given(encoder=encoder, algorithm=algorithm))
    return LoadedPolicy(open_agent(opened, settings, best, stochastic), stochastic)


def given(**options: Any) -> dict[str, Any]:
    """Return the options that are not None."""
    return {name: value for name, value in options.items() if value is not None}


def open_agent(run: Run, settings: Settings, best: bool = False, stochastic: bool = False) -> Agent:
    """Return a run's saved policy as a frozen agent."""
    path = run.path / (BEST_POLICY if best else POLICY)
    if not path.is_file():
        advice = "It appears with the first checkpoint, and 'rollick resume' makes it again if it is lost."
        raise FileNotFoundError(
            f"{run.path} has no {path.name}. {'Only a run with --eval-every keeps one.' if best else advice}"
        )
    saved = read_policy(path)
    misfit = f"{path} does not fit the networks that {CONFIG} describes"
    try:
        with at_most_weights(sum(tensor.numel() for tensor in saved.weights.values())):
            agent = untrained_agent(settings, saved.specs)
    except TooManyWeights:
        raise ValueError(f"{misfit}, which are larger. Was that edited?") from None
    except (ValueError, LookupError, ArithmeticError, RuntimeError) as error:
        raise ValueError(f"No agent can be built for {path}. {error}") from error
    lacks_deviation = saved.version == 1 and SCALE in agent.state_dict()
    weights = saved.weights | ({SCALE: agent.state_dict()[SCALE]} if lacks_deviation else {})
    if difference := first_difference(agent.state_dict(), weights):
        raise ValueError(f"{misfit}: {difference}. Was that edited?")
    if stochastic and not agent._is_stochastic:
        raise ValueError(
            f"{settings.algorithm} learns no distribution to sample actions from. Drop stochastic."
        )
    if stochastic and lacks_deviation:
        raise ValueError(
            f"{path} has format version 1, which kept no deviation to sample with. Delete it, and 'rollick resume' "
            "writes it anew from the checkpoint."
        )
    agent.load_state_dict(weights)
    return agent


def untrained_agent(settings: Settings, specs: EnvSpecs) -> Agent:
    """Return a frozen agent on the CPU, to load weights into."""
    with own_generators(0):  # initialising the networks must not move the caller's generators
        return make_agent(settings, specs).eval().requires_grad_(False)


def frozen_copy(agent: Agent) -> Agent:
    """Return an agent that is in training as it would be loaded from its file."""
    copy = untrained_agent(agent.settings, agent.specs)
    copy.load_state_dict(agent.state_dict())
    return copy


def first_difference(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> str:
    """Return, in words, a tensor whose shape differs between the networks and a file, or nothing."""
    for name in [*ours, *theirs]:
        here, there = (list(side[name].shape) if name in side else "absent" for side in (ours, theirs))
        if here != there:
            return f"{name} is {here} here, and {there} as saved"
    return ""
