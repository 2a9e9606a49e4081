"""Greedy choice from a distribution of returns for each action (Bellemare et al., 2017)."""

from collections.abc import Sequence
from typing import Any

from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from rollick._core.keys import Key, join
from rollick.data.specs import TensorSpec
from rollick.modules._plans.flat_module import Rows, planned
from rollick.modules._plans.planners import sequence_steps
from rollick.modules.q_values import QValueActor, QValueModule, writing_values
from rollick.modules.sequences import SafeSequential


@planned
class DistributionalQValueModule(QValueModule):
    """Chooses the action of highest mean return, given a distribution of returns for each action.

    It is the last part of a `DistributionalQValueActor`, and reads log-probabilities of the shape
    ``[*batch, atoms, actions]``.

    Args:
        action_space: How the action is encoded: ``"categorical"`` for an index, ``"one_hot"``, or
            ``"mult_one_hot"`` for several one-hot choices laid end to end. Give this or ``spec``.
        support: The return that each atom stands for, in rising order.
        action_value_key: The key of the log-probabilities. The default is ``"action_value"``.
        action_mask_key: The key of a boolean mask of the allowed actions. By default all are allowed.
        out_keys: The keys of the action and of the log-probabilities. The second must be
            ``action_value_key``.
        var_nums: For ``"mult_one_hot"``, how many options each choice has.
        spec: The action's `Categorical` or `OneHot` spec, or a `Composite` that holds it.
        safe: Project the action into ``spec``.
    """

    _LATER_OUT_KEYS = ()
    support: Tensor

    def __init__(
        self,
        action_space: str | None,
        support: Tensor,
        action_value_key: Key | None = None,
        action_mask_key: Key | None = None,
        out_keys: Sequence[Key] | None = None,
        var_nums: Sequence[int] | None = None,
        spec: TensorSpec | None = None,
        safe: bool = False,
    ) -> None:
        super().__init__(action_space, action_value_key, action_mask_key, out_keys, var_nums, spec, safe)
        is_list = isinstance(support, Tensor) and support.ndim == 1 and len(support) > 1
        if not (is_list and (support.diff() > 0).all() and support.isfinite().all()):
            raise ValueError(
                f"support is a tensor of rising returns, such as torch.linspace(-10, 10, 51), not {support!r}."
            )
        self.register_buffer("support", support.clone())

    def compute(self, rows: Rows, log_probs: Tensor, mask: Tensor | None = None) -> tuple[Tensor, ...]:
        """Return the greedy action, and the log-probabilities as they are."""
        if log_probs.shape[-2:-1] != self.support.shape:
            raise RuntimeError(
                f"With {len(self.support)} atoms, the network must give [..., {len(self.support)}, actions], "
                f"not {list(log_probs.shape)}. An MLP takes out_features=(atoms, actions)."
            )
        means = (log_probs.exp() * self.support.unsqueeze(-1)).sum(-2)
        return super().compute(rows, means, mask)[0], log_probs


class DistributionalQValueActor(QValueActor):
    """A greedy policy over a distribution of returns for each action, which `DistributionalDQNLoss` trains.

    It writes the ``"action"`` of highest mean return, and the log-probabilities of the returns (Bellemare et
    al., 2017, "A Distributional Perspective on Reinforcement Learning").

    Args:
        module: A network that gives logits of the shape ``[*batch, atoms, actions]``, or a TensorDict module
            that writes them under ``action_value_key``.
        support: The return that each atom stands for, in rising order, such as
            ``torch.linspace(-10, 10, 51)``.
        in_keys: What a plain ``module`` reads, by default ``"observation"``. A TensorDict module keeps its
            own keys.
        spec: The action's `Categorical` or `OneHot` spec, or a `Composite` that holds it.
        safe: Project the action into ``spec``.
        var_nums: For ``"mult_one_hot"``, how many options each choice has.
        action_space: How the action is encoded: ``"categorical"`` for an index, ``"one_hot"``, or
            ``"mult_one_hot"`` for several one-hot choices laid end to end. Give this or ``spec``.
        action_value_key: The key under which the log-probabilities are written.
        action_mask_key: The key of a boolean mask of the allowed actions. By default all are allowed.
        make_log_softmax: Normalise the logits over the atoms. Pass False if ``module`` gives
            log-probabilities.
    """

    _plan_steps = sequence_steps

    def __init__(
        self,
        module: Any,
        support: Tensor,
        in_keys: Sequence[Key] | None = None,
        spec: TensorSpec | None = None,
        safe: bool = False,
        var_nums: Sequence[int] | None = None,
        action_space: str | None = None,
        action_value_key: Key = "action_value",
        action_mask_key: Key | None = None,
        make_log_softmax: bool = True,
    ) -> None:
        key = join(action_value_key)
        normalise = [TensorDictModule(nn.LogSoftmax(-2), [key], [key])] if make_log_softmax else []
        greedy = DistributionalQValueModule(
            action_space, support, key, action_mask_key, None, var_nums, spec, safe
        )
        members = writing_values(module, in_keys, key), *normalise, greedy
        SafeSequential.__init__(self, *members)
        self.action_space, self.action_value_key = greedy.action_space, key
        # A move to another device would part a shared buffer, and so change a loss's state_dict.
        self.register_buffer("support", greedy.support.clone())
