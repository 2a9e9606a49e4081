"""What an algorithm gives the trainer."""

import math
from typing import Any, ClassVar

from rollick.training.agent.actions import MOST_COMBINATIONS, Actions
from rollick.training.agent.heads import Head
from rollick.training.agent.policy import Agent
from rollick.training.agent.specs import EnvSpecs
from rollick.training.algorithms import ALGORITHMS, algorithm_class, settings_class
from rollick.training.loops.base import Loop
from rollick.training.settings.common import Settings
from rollick.training.settings.families import OfflineSettings, OnPolicySettings


class Algorithm:
    """The base class of an algorithm, which says what its settings are, how it chooses actions, and how it learns.

    A subclass sets ``settings_class`` and ``head``, and defines `make_loop`. Pass the subclass to `train`, or name
    it as in ``rollick train py:module:Name ENV``. Its runs can be resumed, evaluated and exported like any other.

    Args:
        settings: The run's settings, an instance of ``settings_class``. They are kept as ``self.settings``.
    """

    settings_class: ClassVar[type[Settings]]
    """A frozen dataclass that extends `OnPolicySettings`, `OffPolicySettings` or `OfflineSettings`."""
    head: ClassVar[type[Head] | tuple[type[Head], ...]]
    """The `Head` that chooses actions. Of a tuple, the first that takes the env's actions is used."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    def make_loop(self, agent: Agent) -> Loop:
        """Build the loss, and the loop that trains the agent with it.

        Args:
            agent: The untrained policy. It also makes critics for the same observations.

        Returns:
            An `OnPolicyLoop`, an `OffPolicyLoop` or an `OfflineLoop`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define make_loop(agent).")

    @classmethod
    def without_effect(cls, agent: Agent) -> dict[str, str]:
        """Say which of the algorithm's settings do nothing in this env, so that a user who changes one is warned.

        Args:
            agent: The policy, whose ``actions`` say what it has to choose.

        Returns:
            The name of each such setting, with the reason. By default there are none.
        """
        return {}


def make_agent(settings: Settings, specs: EnvSpecs) -> Agent:
    """Return an untrained agent on the CPU, for the algorithm that ``settings`` names. This builds no env."""
    actions = Actions(specs, settings.rules)
    if specs.team and not isinstance(settings, OnPolicySettings):
        raise ValueError(
            f"{settings.algorithm} trains one agent, and {settings.env} has {len(specs.team)}. "
            f"Use {fitting_algorithms(specs, settings)}."
        )
    heads = _heads_of(settings.algorithm)
    head = next((head for head in heads if head.takes(actions)), None)
    if head is None:
        raise ValueError(
            f"{settings.algorithm} needs {_listed([head.needs for head in heads])} actions, and those of "
            f"{settings.env} are {actions.kind}. Use {fitting_algorithms(specs, settings)}."
        )
    return Agent(settings, specs, head)


def fitting_algorithms(specs: EnvSpecs, settings: Settings) -> str:
    """Return, in words, the built-in algorithms that can choose an env's actions."""
    actions = Actions(specs, settings.rules)
    can_join = len(actions.options) < 2 or math.prod(actions.options) <= MOST_COMBINATIONS
    fitting = [
        name
        for name in ALGORITHMS
        if any(head.takes(actions) and (can_join or not head.makes_one_choice) for head in _heads_of(name))
        and (not specs.team or issubclass(settings_class(name), OnPolicySettings))
    ]
    offline = [name for name in fitting if issubclass(settings_class(name), OfflineSettings)]
    online = _listed([name for name in fitting if name not in offline])
    return f"{online}, or with a dataset {_listed(offline)}" if offline else online


def _heads_of(algorithm: str) -> tuple[type[Head], ...]:
    heads = algorithm_class(algorithm).head
    return heads if isinstance(heads, tuple) else (heads,)


def _listed(names: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
