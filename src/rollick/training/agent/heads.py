"""From features to an action. Each head makes the one actor that collects, learns, is evaluated and is exported."""

import math
from typing import Any, ClassVar

import torch
from tensordict.nn import (
    AddStateIndependentNormalScale,
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictSequential,
)
from torch import Tensor, nn
from torch.distributions import Categorical

from rollick.modules import (
    DistributionalQValueActor,
    IndependentNormal,
    MaskedCategorical,
    NormalParamExtractor,
    ProbabilisticActor,
    QValueModule,
    TanhNormal,
)
from rollick.training.agent.actions import Actions
from rollick.training.agent.factored import Factored, SplitByChoice
from rollick.training.agent.networks import make_mlp
from rollick.training.agent.team_networks import make_team_network

Stages = list[TensorDictModuleBase]
"""Modules that run one after the other."""


class Head(nn.Module):
    """The last part of an agent, which turns features into an action. An `Algorithm` names the one that it needs.

    A subclass makes its networks in ``__init__``, keeps them as attributes, and defines `make_actor`.

    Args:
        settings: The run's settings.
        features: How many features it reads for each step.
        actions: What the agent has to choose.
    """

    _is_pure = True
    needs: ClassVar[str] = "bounded continuous"
    """The kind of action that it takes, in words, for error messages. Change this together with `takes`."""
    makes_one_choice: ClassVar[bool] = False
    """Whether a discrete action of several parts must become one choice among all combinations."""

    def __init__(self, settings: Any, features: int, actions: Actions) -> None:
        super().__init__()

    @staticmethod
    def takes(actions: Actions) -> bool:
        """Return whether this head can choose such ``actions``."""
        return actions.kind == "continuous"

    def make_actor(self, trunk: Stages, features_key: str, mask_key: str | None) -> TensorDictModuleBase:
        """Return a TensorDict module that runs ``trunk`` and then writes ``"action"``.

        Args:
            trunk: The modules to run first, such as an encoder and a GRU. The list may be empty.
            features_key: The key that holds the features once ``trunk`` has run.
            mask_key: The key of the flags that say which options are allowed, or None if the env gives no mask.
        """
        raise NotImplementedError(f"{type(self).__name__} must define make_actor.")


class GaussianHead(Head):
    """A Gaussian policy with a learned deviation that does not depend on the state, as IQL uses.

    A sample may lie outside [-1, 1], and is then clipped on its way to the env.

    Args:
        settings: The run's settings, for ``hidden_sizes`` and ``activation``.
        features: How many features it reads for each step.
        actions: What the agent has to choose, which must be continuous and bounded.
    """

    def __init__(self, settings: Any, features: int, actions: Actions) -> None:
        super().__init__(settings, features, actions)
        self.network = make_mlp(settings, features, actions.numbers)
        self.scale = AddStateIndependentNormalScale(actions.numbers)

    def make_actor(self, trunk: Stages, features_key: str, mask_key: str | None) -> TensorDictModuleBase:
        return _gaussian_actor([*trunk, TensorDictModule(self.network, [features_key], ["loc"])], self.scale)


class StochasticHead(Head):
    """A policy for any kind of action, as PPO uses: a categorical for each choice, and a Gaussian for the numbers.

    The Gaussian's deviation is learned, and does not depend on the state. Its actor also writes
    ``"action_log_prob"``, and obeys the env's action mask.

    Args:
        settings: The run's settings, for ``hidden_sizes``, ``activation`` and any ``initial_std``.
        features: How many features it reads for each step.
        actions: What the agent has to choose.
    """

    needs = "any"

    def __init__(self, settings: Any, features: int, actions: Actions) -> None:
        super().__init__(settings, features, actions)
        # A small last layer starts the policy out close to uniform, or to the middle of its range.
        sizes = features, sum(actions.options) + actions.numbers
        self.network: nn.Module
        if actions.agents:
            self.network = make_team_network(settings, actions.agents, *sizes, last_gain=0.01)
        else:
            self.network = make_mlp(settings, *sizes, last_gain=0.01)
        self.split = SplitByChoice(actions.options) if actions.options and not actions.is_one_choice else None
        self.scale = None
        if actions.numbers:
            first = math.log(getattr(settings, "initial_std", 1.0))
            own = (actions.agents,) if actions.agents and not settings.share_weights else ()
            self.scale = AddStateIndependentNormalScale((*own, actions.numbers), init_value=first)

    @staticmethod
    def takes(actions: Actions) -> bool:
        return True

    def make_actor(self, trunk: Stages, features_key: str, mask_key: str | None) -> TensorDictModuleBase:
        def writing(key: str) -> Stages:
            return [*trunk, TensorDictModule(self.network, [features_key], [key])]

        masks = [] if mask_key is None else [mask_key]
        if self.split is not None:
            split = TensorDictModule(self.split, ["outputs", *masks], ["logits", "allowed", "loc"])
            if self.scale is None:
                return _actor([*writing("outputs"), split], ["logits", "allowed"], Factored)
            scale = TensorDictModule(self.scale, ["loc"], ["loc", "scale"])
            return _actor(
                [*writing("outputs"), split, scale], ["logits", "allowed", "loc", "scale"], Factored
            )
        if self.scale is not None:
            return _gaussian_actor(writing("loc"), self.scale)
        if mask_key is None:
            return _actor(writing("logits"), ["logits"], Categorical)
        return _actor(writing("logits"), {"logits": "logits", "mask": mask_key}, MaskedCategorical)


class CategoricalHead(StochasticHead):
    """A policy with a probability for each action that is allowed, as SAC uses for discrete actions.

    If the action has several parts, it makes one choice among all their combinations. It takes the arguments of
    `StochasticHead`.
    """

    needs = "discrete"
    makes_one_choice = True

    @staticmethod
    def takes(actions: Actions) -> bool:
        return actions.kind == "discrete"


class SquashedGaussianHead(Head):
    """A Gaussian policy whose mean and deviation depend on the state, put through a tanh, as SAC uses.

    Args:
        settings: The run's settings, for ``hidden_sizes`` and ``activation``.
        features: How many features it reads for each step.
        actions: What the agent has to choose, which must be continuous and bounded.
    """

    def __init__(self, settings: Any, features: int, actions: Actions) -> None:
        super().__init__(settings, features, actions)
        self.network = make_mlp(settings, features, 2 * actions.numbers)
        self.spec = actions.spec

    def make_actor(self, trunk: Stages, features_key: str, mask_key: str | None) -> TensorDictModuleBase:
        module = TensorDictSequential(
            *trunk,
            TensorDictModule(self.network, [features_key], ["outputs"]),
            TensorDictModule(NormalParamExtractor(), ["outputs"], ["loc", "scale"]),
        )
        return ProbabilisticActor(module, ["loc", "scale"], spec=self.spec, distribution_class=TanhNormal)


class DeterministicHead(Head):
    """A policy whose action is the tanh of a network's output, as DDPG and TD3 use.

    Args:
        settings: The run's settings, for ``hidden_sizes`` and ``activation``.
        features: How many features it reads for each step.
        actions: What the agent has to choose, which must be continuous and bounded.
    """

    def __init__(self, settings: Any, features: int, actions: Actions) -> None:
        super().__init__(settings, features, actions)
        self.network = make_mlp(settings, features, actions.numbers)

    def make_actor(self, trunk: Stages, features_key: str, mask_key: str | None) -> TensorDictModuleBase:
        outputs = TensorDictModule(self.network, [features_key], ["outputs"])
        return TensorDictSequential(*trunk, outputs, TensorDictModule(nn.Tanh(), ["outputs"], ["action"]))


class QValueHead(Head):
    """A policy that gives each action a value and chooses the highest that is allowed, as DQN uses.

    Its actor also writes the values, under ``"action_value"``.

    Args:
        settings: The run's settings, for ``hidden_sizes`` and ``activation``. If they have DQN's ``dueling`` or
            ``distributional``, it follows those too.
        features: How many features it reads for each step.
        actions: What the agent has to choose, which must be discrete.
    """

    needs = "discrete"
    makes_one_choice = True

    def __init__(self, settings: Any, features: int, actions: Actions) -> None:
        super().__init__(settings, features, actions)
        self.support: tuple[float, float, int] | None = None
        atoms: tuple[int, ...] = ()
        if getattr(settings, "distributional", False):
            ends = [settings.reward_scale * end for end in (settings.min_return, settings.max_return)]
            self.support, atoms = (ends[0], ends[1], settings.atoms), (settings.atoms,)
        options = actions.options[0]
        self.network: nn.Module = make_mlp(settings, features, (*atoms, options) if atoms else options)
        if getattr(settings, "dueling", False):
            self.network = Dueling(self.network, make_mlp(settings, features, (*atoms, 1)))

    @staticmethod
    def takes(actions: Actions) -> bool:
        return actions.kind == "discrete"

    def make_actor(self, trunk: Stages, features_key: str, mask_key: str | None) -> TensorDictModuleBase:
        values = TensorDictModule(self.network, [features_key], ["action_value"])
        if self.support is None:
            return TensorDictSequential(*trunk, values, QValueModule("categorical", action_mask_key=mask_key))
        return DistributionalQValueActor(
            TensorDictSequential(*trunk, values),
            torch.linspace(*self.support),
            action_space="categorical",
            action_mask_key=mask_key,
        )


class Dueling(nn.Module):
    """Gives ``V(s) + A(s, a) - mean_a A(s, a)`` (Wang et al., 2016)."""

    _is_pure = True

    def __init__(self, advantage: nn.Module, value: nn.Module) -> None:
        super().__init__()
        self.advantage, self.value = advantage, value

    def forward(self, features: Tensor) -> Tensor:
        advantage = self.advantage(features)
        return self.value(features) + advantage - advantage.mean(-1, keepdim=True)


def _gaussian_actor(stages: Stages, scale: nn.Module) -> ProbabilisticActor:
    return _actor(
        [*stages, TensorDictModule(scale, ["loc"], ["loc", "scale"])], ["loc", "scale"], IndependentNormal
    )


def _actor(stages: Stages, in_keys: list[str] | dict[str, str], distribution: type) -> ProbabilisticActor:
    module = TensorDictSequential(*stages)
    return ProbabilisticActor(module, in_keys, distribution_class=distribution, return_log_prob=True)
