"""Behavioural cloning (Pomerleau, 1991): supervised learning of a dataset's actions."""

import dataclasses
from collections.abc import Callable

import torch
from tensordict.nn.distributions import Delta
from torch import Tensor, nn

from rollick._core.batch import Batch, same_shape
from rollick._core.keys import Key, key_list
from rollick.modules.distributions import TanhDelta
from rollick.objectives._networks.distribution import ActionDistribution, Actions
from rollick.objectives._networks.network import overlap
from rollick.objectives.functional import cross_entropy, distance_loss
from rollick.objectives.loss import LossModule, Reduction, Terms, one_of, per_row


class BCLoss(LossModule):
    """Behavioural cloning, which trains an actor to choose the actions that a dataset holds.

    From Pomerleau, 1991, "Efficient Training of Artificial Neural Networks for Autonomous Navigation".

    It reads the actor's inputs and the ``"action"``, and returns one term, ``loss_bc``.
    ``set_keys(pad_mask=...)`` names a flag that is true on padding, such as that of a chunk of actions.

    Args:
        actor_network: A TensorDict module that writes the action, with or without a distribution.
        loss_function: ``"l1"``, ``"l2"`` (or ``"mse"``), ``"smooth_l1"``, ``"cross_entropy"``, or a function
            of the chosen and the stored action. For an actor with a distribution, the default is minus the
            stored action's log-probability. For any other it is ``"mse"``, or ``"cross_entropy"`` on logits
            if the stored actions are not floats.
        reduction: How the rows' losses are combined: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
    """

    @dataclasses.dataclass
    class _AcceptedKeys(LossModule._AcceptedKeys):
        action: Key = "action"
        pad_mask: Key | None = None

    def __init__(
        self,
        actor_network: nn.Module,
        *,
        loss_function: str | Callable[[Tensor, Tensor], Tensor] | None = None,
        reduction: Reduction | None = None,
    ) -> None:
        super().__init__(reduction=reduction, use_prioritized_weights=False)
        if not callable(loss_function):
            one_of("loss_function", loss_function, (None, "l1", "l2", "mse", "smooth_l1", "cross_entropy"))
        self.loss_function = loss_function
        self.convert_to_functional(actor_network, "actor_network")

    def terms(self, batch: Batch) -> Terms:
        """Return ``loss_bc`` for ``batch``."""
        steps, network, key = self._prepared(batch), self._networks["actor_network"], self.tensor_keys.action
        stored = {name: steps[name].detach() for name in steps.values if overlap([name], key_list(key))}
        steps = steps.plus(stored)
        if network.actor is not None and self.loss_function in (None, "cross_entropy"):
            policy = ActionDistribution(network, steps, self._renamed_action(network))
            if not any(
                isinstance(head, (Delta, TanhDelta)) for head in policy.outputs.distributions.values()
            ):
                return {"loss_bc": self._reduce(-policy.log_prob_of_stored_actions(), steps)}
        written = network(steps)
        chosen: Actions = {name: written[name] for name in written if overlap([name], key_list(key))}
        if not chosen:
            raise KeyError(f"The actor wrote {list(written)}, not {key!r}. Use set_keys(action=...).")
        errors = [self._error(action, steps[name]) for name, action in chosen.items()]
        if len(errors) == 1:
            return {"loss_bc": self._reduce(errors[0], steps)}
        return {"loss_bc": self._reduce(torch.cat([e.reshape(*steps.size, -1) for e in errors], -1), steps)}

    def _error(self, chosen: Tensor, stored: Tensor) -> Tensor:
        name = self.loss_function or ("mse" if stored.is_floating_point() else "cross_entropy")
        if name == "cross_entropy":
            return cross_entropy(chosen, stored)
        if isinstance(name, str):
            return distance_loss(chosen, stored, "l2" if name == "mse" else name)
        if stored.is_floating_point():
            same_shape(action=chosen, stored_action=stored)
        return name(chosen, stored)

    def _mask(self, batch: Batch, shape: torch.Size) -> Tensor | None:
        mask = super()._mask(batch, shape)
        if self.tensor_keys.pad_mask is None:
            return mask
        is_real = ~per_row(batch[self.tensor_keys.pad_mask].bool(), shape, "a pad_mask")
        return is_real if mask is None else mask & is_real
