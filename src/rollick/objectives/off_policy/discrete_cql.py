"""Conservative Q-learning for discrete actions (Kumar et al., 2020), on top of DQN."""

import dataclasses

from torch import Tensor

from rollick._core.batch import Batch, BatchLike
from rollick._core.keys import Key
from rollick.objectives.functional import distance_loss
from rollick.objectives.loss import Terms
from rollick.objectives.off_policy.base import Term
from rollick.objectives.off_policy.dqn import DQNLoss


class DiscreteCQLLoss(DQNLoss):
    """Conservative Q-learning for discrete actions: offline DQN that lowers the values of unseen actions.

    From Kumar et al., 2020, "Conservative Q-Learning for Offline Reinforcement Learning". It takes the
    arguments of `DQNLoss`, and reads the same keys.

    It returns the terms ``loss_qvalue``, which is half of DQN's term, and ``loss_cql``. Weight ``loss_cql``
    as you like, and add the two. The diagnostics are ``td_error``, ``pred_value`` and ``target_value``. It
    writes the squared error into the batch as ``"td_error"``, and the values of all actions as
    ``"pred_val"``.
    """

    @dataclasses.dataclass
    class _AcceptedKeys(DQNLoss._AcceptedKeys):
        pred_val: Key = "pred_val"

    _RESERVED = (*DQNLoss._RESERVED, "pred_val")

    def terms(self, batch: Batch) -> Terms:
        """Return both terms, and write ``"td_error"``, the squared error, into ``batch``."""
        steps = self._prepared(batch)
        action_values, q_value = self._values(steps)
        loss_qvalue, diagnostics = self._value_term(batch, steps, action_values, q_value)
        return {
            "loss_qvalue": loss_qvalue,
            "loss_cql": self._cql_term(steps, action_values, q_value),
            **diagnostics,
        }

    def value_loss(self, tensordict: BatchLike) -> Term:
        """Return ``loss_qvalue`` and a dict of its diagnostics. Write ``"td_error"`` into ``tensordict``."""
        steps = self._prepared(tensordict)
        return self._value_term(tensordict, steps, *self._values(steps))

    def cql_loss(self, tensordict: BatchLike) -> Term:
        """Return ``loss_cql`` for ``tensordict``, and an empty dict."""
        steps = self._prepared(tensordict)
        return self._cql_term(steps, *self._values(steps)), {}

    def _value_term(self, given: BatchLike, steps: Batch, action_values: Tensor, q_value: Tensor) -> Term:
        """Move ``Q(s, a)`` towards ``r + gamma * max Q'(s', a')``."""
        target = self._target(steps)
        loss = self._reduce(distance_loss(q_value, target, self.loss_function) / 2, steps)
        given[self.tensor_keys.priority] = error = (q_value.detach() - target).square().unsqueeze(-1)
        given[self.tensor_keys.pred_val] = action_values.detach()
        return loss, {
            "td_error": error.mean(0),
            "pred_value": action_values.detach().mean(),
            "target_value": target.mean(),
        }

    def _cql_term(self, steps: Batch, action_values: Tensor, q_value: Tensor) -> Tensor:
        """Lower ``log sum_a exp Q(s, a) - Q(s, a_data)``."""
        return self._reduce(action_values.logsumexp(-1) - q_value, steps)
