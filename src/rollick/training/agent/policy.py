"""The one policy: training, evaluation, `load` and `export` all run these modules."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictSequential,
)
from torch import Tensor, nn

from rollick._core.keys import Key
from rollick.data import TensorSpec
from rollick.modules._plans.plan import plan_of
from rollick.training.agent.actions import Actions
from rollick.training.agent.heads import Head
from rollick.training.agent.inputs import Inputs
from rollick.training.agent.masks import ActionMask
from rollick.training.agent.networks import Trunk, make_mlp
from rollick.training.agent.preprocessing import Preprocessing
from rollick.training.agent.specs import EnvSpecs
from rollick.training.agent.team_networks import make_team_network
from rollick.training.settings.common import Settings

STATE = "recurrent_state"
_MASK = "input_mask"


class Agent(nn.Module):
    """The policy that a run trains: preprocessing, a normaliser, an encoder, maybe a GRU, and a head.

    The trainer builds it and hands it to `Algorithm.make_loop`. Its actor, and the critics that it makes, read
    minibatches as the loops prepare them and write under the usual keys. So you can pass them to any loss.

    Attributes:
        actor: The TensorDict module that writes ``"action"``.
        actions: What the agent has to choose.
        action_spec: The spec of the actor's action, which the agent turns into the env's.
        mask_key: The key of the flags that say which options are allowed, or None if the env gives no mask.
        head: The last part of the actor, of the class that the algorithm names.
        settings: The run's settings.
        specs: The env's observations and actions, without batch dimensions.
    """

    _is_pure = True
    actor: TensorDictModuleBase
    action_spec: TensorSpec
    mask_key: str | None

    def __init__(self, settings: Settings, specs: EnvSpecs, head: type[Head]) -> None:
        super().__init__()
        self.settings, self.specs = settings, specs
        self.actions = Actions(specs, settings.rules)
        self._mask = ActionMask(specs, self.actions, settings.rules)
        if head.makes_one_choice or settings.rules.joins_action_parts or self._mask.covers_combinations:
            self.actions.join_choices()
        self.action_spec = self.actions.spec
        self.mask_key = _MASK if self._mask else None
        self.preprocessing = Preprocessing(list(specs.observations.values()), settings)
        self.inputs = Inputs(self.preprocessing.specs, settings)
        self.state_size = getattr(settings, "recurrent_size", 0)
        if specs.team and self.state_size:
            raise ValueError(
                "A team has no GRU. Drop recurrent_size, and have the env show what must be remembered."
            )
        self.trunk = self._make_trunk(self.state_size)
        self.head = head(settings, self.trunk.size, self.actions)
        # Not a submodule: it holds the parts above, whose weights are saved once, under their own names.
        vars(self)["actor"] = self.head.make_actor(self.trunk.stages(), self.trunk.out_key, self.mask_key)
        self._require_saved_weights()
        self._plan = plan_of(self.actor)
        self._memory_sizes = [self.state_size] * bool(self.state_size) + self.preprocessing.memory_sizes
        self.memory_size = sum(self._memory_sizes)

    def state_critic(self, shares_encoder: bool = True) -> TensorDictSequential:
        """Return a new network for V(s), which writes ``"state_value"``.

        Args:
            shares_encoder: Use the actor's encoder and GRU. Otherwise it has an encoder of its own, and no GRU.
        """
        trunk = self.trunk if shares_encoder else self._make_trunk()
        settings: Any = self.settings
        if self.specs.team:
            mlp = make_team_network(
                settings, self.actions.agents, trunk.size, 1, 1.0, settings.central_critic
            )
        else:
            mlp = make_mlp(settings, trunk.size, 1, last_gain=1.0)
        return TensorDictSequential(*trunk.stages(), TensorDictModule(mlp, [trunk.out_key], ["state_value"]))

    def action_critic(self, make_network: Callable[[int], nn.Module] | None = None) -> TensorDictSequential:
        """Return a new network for Q(s, a) of a continuous action, which writes ``"state_action_value"``.

        It has an encoder of its own.

        Args:
            make_network: A function that makes the network after the encoder, in place of the usual MLP. It gets
                the number of features plus the size of the action. Its network is called with those two tensors.
        """
        trunk = self._make_trunk()
        inputs = trunk.size + self.actions.numbers
        network = make_mlp(self.settings, inputs, 1) if make_network is None else make_network(inputs)
        head = TensorDictModule(network, [trunk.out_key, "action"], ["state_action_value"])
        return TensorDictSequential(*trunk.stages(), head)

    def choice_critic(self, out_key: str = "state_action_value") -> TensorDictSequential:
        """Return a new network that gives Q(s, a) for every option of a discrete action at once.

        It has an encoder of its own.

        Args:
            out_key: The key under which it writes the values.
        """
        trunk = self._make_trunk()
        mlp = make_mlp(self.settings, trunk.size, self.actions.options[0])
        return TensorDictSequential(*trunk.stages(), TensorDictModule(mlp, [trunk.out_key], [out_key]))

    def forward(
        self, observations: Sequence[Tensor], memory: Tensor | None
    ) -> tuple[list[Tensor], Tensor | None]:
        """Choose an action.

        Args:
            observations: A ``[rows, ...]`` tensor for each of the env's observations, as the env gives them.
                In a team, every tensor has a dimension of agents after the rows.
            memory: The GRU's state and the latest pictures, ``[rows, memory_size]``. It is zero on an episode's
                first step, and None for an agent that has neither.

        Returns:
            The env's action, as a tensor for each of its keys, and the next memory.
        """
        remembered = [] if memory is None else list(memory.split(self._memory_sizes, -1))
        recurrence: dict[Key, Tensor] = {}
        if self.state_size:
            state = remembered.pop(0)
            recurrence = {
                STATE: state.unsqueeze(1),
                "is_init": torch.zeros_like(state[:, :1], dtype=torch.bool),
            }
        stored, remembered = self.preprocessing(observations, remembered)
        decision = self._decide(stored, recurrence)
        if self.state_size:
            remembered.insert(0, decision["next", STATE].squeeze(1))
        return self.actions(decision["action"]), torch.cat(remembered, -1) if remembered else None

    @property
    def _is_stochastic(self) -> bool:
        return any(isinstance(module, ProbabilisticTensorDictModule) for module in self.actor.modules())

    def _network_inputs(self, stored: Sequence[Tensor]) -> dict[Key, Tensor]:
        """Return what the actor and the critics read, from observations in the form in which they are stored."""
        inputs: dict[Key, Tensor] = dict(zip(self.inputs.out_keys, self.inputs(stored), strict=True))
        if self.mask_key is not None:
            inputs[self.mask_key] = self._mask(stored, self.actions)
        return inputs

    def _decide(self, stored: Sequence[Tensor], recurrence: dict[Key, Tensor]) -> dict[Key, Any]:
        """Run the actor on ``[rows, ...]`` stored observations, and return all that it read and wrote."""
        values = self._network_inputs(stored) | recurrence
        return values | self._plan(values, stored[0].shape[:1])

    def _without_effect(self) -> dict[str, str]:
        """Return the settings that this env leaves with no effect, each with the reason."""
        idle = {}
        pictures = self.preprocessing.pictures
        if not pictures:
            idle["frame_stack"] = "the agent stacks no pictures"
        if not any(list(self.specs.observations.values())[at].shape[2:] == (3,) for at in pictures):
            idle["grayscale"] = "the agent shrinks no colour pictures"
        if not self.inputs.vectors:
            idle["normalize_observations"] = "there are no observations of numbers"
        if not self.actions.numbers:
            idle["initial_std"] = "the actions are discrete"
        if not self.specs.team:
            idle |= dict.fromkeys(("share_weights", "central_critic"), "the env has one agent")
        return idle

    def _make_trunk(self, recurrent_size: int = 0) -> Trunk:
        stored = dict(zip(self.specs.observations, self.preprocessing.specs, strict=True))
        return Trunk(self.settings, self.inputs, stored, recurrent_size)

    def _require_saved_weights(self) -> None:
        if not set(self.actor.parameters()) <= set(self.parameters()):
            raise ValueError(
                f"{type(self.head).__name__}.make_actor makes new weights, which would not be saved. "
                "Make them in __init__, as attributes."
            )
