"""Q-learning for a team, whose value is a mix of its agents': VDN and QMIX (Rashid et al., 2018)."""

import dataclasses
from typing import Literal

import torch
from torch import Tensor, nn

from rollick._core.batch import Batch, without_unit
from rollick._core.keys import Key
from rollick.data.specs import TensorSpec
from rollick.objectives._networks.network import output_of
from rollick.objectives.functional import chosen_value, distance_loss
from rollick.objectives.keys import refuse_observations
from rollick.objectives.loss import Reduction, Terms
from rollick.objectives.off_policy.base import OffPolicyLoss
from rollick.objectives.off_policy.dqn import encoding_for, greedy_value


class QMixerLoss(OffPolicyLoss):
    """Q-learning for a team that shares one reward, whose value is a mix of its agents' values: QMIX or VDN.

    From Rashid et al., 2018, "QMIX: Monotonic Value Function Factorisation for Deep Multi-Agent Reinforcement
    Learning".

    It reads the networks' inputs, both at the root and under ``"next"``, ``("agents", "action")``, and the
    team's ``"reward"`` and ``"terminated"`` under ``"next"``. It returns one term, ``loss``. It writes the
    squared error into the batch, as ``"td_error"``.

    Args:
        local_value_network: Writes each agent's values as ``("agents", "action_value")``. It usually ends in
            a `QValueModule`.
        mixer_network: A `QMixer` or `VDNMixer`, wrapped in a TensorDict module that reads
            ``("agents", "chosen_action_value")`` and any state, and writes ``"chosen_action_value"``.
        loss_function: The distance between a value and its target: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        delay_value: Value next actions with target copies of both networks.
        action_space: How actions are encoded: ``"categorical"``, ``"one_hot"``, or their spec. By default the
            network says.
        reduction: How the rows' losses are combined: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        use_prioritized_weights: Weight each row by the batch's ``"priority_weight"``. ``"auto"`` does so if
            it is there, and True requires it.
    """

    @dataclasses.dataclass
    class _AcceptedKeys(OffPolicyLoss._AcceptedKeys):
        advantage: Key = "advantage"
        value_target: Key = "value_target"
        local_value: Key = ("agents", "chosen_action_value")
        global_value: Key = "chosen_action_value"
        action_value: Key = ("agents", "action_value")
        action: Key = ("agents", "action")

    def __init__(
        self,
        local_value_network: nn.Module,
        mixer_network: nn.Module,
        *,
        loss_function: str = "l2",
        delay_value: bool = True,
        action_space: str | TensorSpec | None = None,
        reduction: Reduction | None = None,
        use_prioritized_weights: bool | Literal["auto"] = "auto",
    ) -> None:
        super().__init__(loss_function, reduction=reduction, use_prioritized_weights=use_prioritized_weights)
        self.delay_value = delay_value
        self.convert_to_functional(
            local_value_network, "local_value_network", create_target_params=delay_value
        )
        self.convert_to_functional(mixer_network, "mixer_network", create_target_params=delay_value)
        self.action_space = encoding_for(local_value_network, action_space, self)

    def terms(self, batch: Batch) -> Terms:
        """Return the loss, and write ``"td_error"``, the squared error, into ``batch``."""
        steps, keys = self._prepared(batch), self.tensor_keys
        written = self._networks["local_value_network"](steps)
        mixed = [key for key in self._networks["mixer_network"].in_keys if key in written]
        refuse_observations(steps, [keys.local_value, *mixed], self)
        action_values, is_index = output_of(written, keys.action_value), self.action_space == "categorical"
        local_values = chosen_value(action_values, steps[keys.action], is_index)
        q_value = self._mixed(
            "mixer_network", steps.plus(written | {keys.action: steps[keys.action]}), local_values
        )
        with torch.no_grad():
            next_steps = self._next_steps(steps)
            written = self._networks["target_local_value_network"](next_steps.batch)
            best_values = greedy_value(written, keys.local_value, keys.action_value)
            next_value = self._mixed("target_mixer_network", next_steps.batch.plus(written), best_values)
            target = self._td_target(steps, next_steps.pick(next_value))
        loss = self._reduce(distance_loss(q_value, target, self.loss_function), steps)
        batch[keys.priority] = (q_value.detach() - target).square().unsqueeze(-1)
        return {"loss": loss}

    def _mixed(self, name: str, steps: Batch, local_values: Tensor) -> Tensor:
        """Return the team's value, given each agent's."""
        keys, mixer = self.tensor_keys, self._networks[name]
        if keys.local_value not in mixer.in_keys:
            raise KeyError(
                f"The mixer reads {mixer.in_keys}, not {keys.local_value!r}. Use set_keys(local_value=...)."
            )
        value = mixer.read(steps.plus({keys.local_value: local_values.unsqueeze(-1)}), keys.global_value)
        return without_unit(value, keys.global_value)
