"""A stochastic actor's distribution over whole actions, which may have several heads."""

from collections.abc import Sequence

from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent, OneHotCategorical

from rollick._core.batch import Batch, same_shape
from rollick._core.keys import Key
from rollick.modules._plans.actor import ActorOutputs, ActorPlan, sample_with_log_prob
from rollick.objectives._networks.divergence import kl_divergence
from rollick.objectives._networks.network import Network, learning_modes, overlap

Actions = dict[Key, Tensor]
"""Each head's part of an action."""


class ActionDistribution:
    """``pi(. | s)`` at each step of a batch, from one pass through the actor.

    Args:
        action_keys: Where the batch keeps the actions, if not under the keys that the actor writes.
        frozen: Give the actor no gradient, and leave its running statistics alone.
    """

    def __init__(
        self, network: Network, batch: Batch, action_keys: Sequence[Key] | None = None, frozen: bool = False
    ) -> None:
        self._network, self._actor, self._batch, self._frozen = network, actor_plan_of(network), batch, frozen
        self._stored_keys = _renames(self._actor.action_keys, action_keys)
        self.action_keys = [self._stored_keys.get(key, key) for key in self._actor.action_keys]
        # Heads that read earlier heads' actions have no one distribution, so each draw takes its own pass.
        self._outputs = None if self._actor.is_chained else self._run()

    @property
    def outputs(self) -> ActorOutputs:
        """What the actor gives for the batch. A head that reads an earlier one sees its stored action."""
        if self._outputs is None:
            self._outputs = self._run()
        return self._outputs

    def rsample(self, count: int | None = None) -> tuple[Actions, Tensor]:
        """Return actions and their log-probability, with gradients. ``count`` adds a first dimension."""
        if not self._actor.is_chained:
            heads, shape = self.outputs.distributions, () if count is None else (count,)
            samples = {key: sample_with_log_prob(head, shape) for key, head in heads.items()}
        elif count is None:
            heads, _, samples = self._run(sample=True)
        else:
            raise NotImplementedError("CQL cannot use action heads that depend on one another.")
        for key, head in heads.items():
            if not head.has_rsample:
                raise TypeError(
                    f"The actor learns through its samples, but the {type(head).__name__} of {key!r} has no "
                    "rsample. For discrete actions, use DiscreteSACLoss, DQNLoss or an on-policy loss."
                )
        actions = {self._stored_keys.get(key, key): action for key, (action, _) in samples.items()}
        return actions, joint([self._of_whole_head(heads[key], pair[1]) for key, pair in samples.items()])

    def stored_actions(self) -> Actions:
        """Return the actions that the batch holds, by the keys that the actor writes."""
        return {key: self._batch[self._stored_keys.get(key, key)] for key in self.outputs.distributions}

    def log_prob_of_stored_actions(self, ndim: int | None = None) -> Tensor:
        """Return ``log pi(a | s)``, summed over every head, and over any dimensions past the first ``ndim``."""
        heads = self.outputs.distributions
        log_probs = {key: _log_prob(heads[key], key, action) for key, action in self.stored_actions().items()}
        if ndim is not None:
            return joint(list(log_probs.values()), ndim)
        return joint([self._of_whole_head(heads[key], log_prob) for key, log_prob in log_probs.items()])

    def log_probs_of_all_actions(self) -> Tensor:
        """Return ``log pi(a | s)`` for each action of a categorical actor, ``[*batch, actions]``."""
        head, *others = heads = list(self.outputs.distributions.values())
        if others or not isinstance(head, (Categorical, OneHotCategorical)):
            raise TypeError(
                f"This needs an actor with one categorical distribution, not {[type(h).__name__ for h in heads]}. "
                "For continuous actions, use SACLoss."
            )
        return head.logits

    def stored_distributions(self) -> dict[Key, Distribution]:
        """Return the distributions whose parameters the batch holds: those that chose its actions."""
        batch = self._batch
        values = {
            key: value.detach() if isinstance(value, Tensor) else value for key, value in batch.values.items()
        }
        return self._actor.distributions_from(values, batch.size, batch.groups)

    def divergence_from(self, old: dict[Key, Distribution], samples: int, ndim: int) -> Tensor:
        """Return ``KL(old || pi)``, summed over every head and over any dimensions past the first ``ndim``."""
        heads = self.outputs.distributions
        return joint([kl_divergence(old[key], head, samples) for key, head in heads.items()], ndim)

    def entropies(self, samples: int, ndim: int) -> dict[Key, Tensor]:
        """Return each head's entropy: in closed form, or else estimated from ``samples`` draws."""
        return {
            key: joint([_entropy(head, samples)], ndim) for key, head in self.outputs.distributions.items()
        }

    def _run(self, sample: bool = False) -> ActorOutputs:
        batch = self._batch
        with self._network.in_place(self._frozen), learning_modes():
            return self._actor(batch.values, batch.size, batch.groups, sample)

    def _of_whole_head(self, head: Distribution, log_prob: Tensor) -> Tensor:
        """Sum over a vector's entries if ``head`` scores each apart, as a bare ``Normal`` does."""
        is_elementwise = (
            head.has_rsample and not head.event_shape and len(head.batch_shape) > len(self._batch.size)
        )
        return log_prob.sum(-1) if is_elementwise else log_prob


def actor_plan_of(network: Network) -> ActorPlan:
    """Return the plan of a network that must be a stochastic actor."""
    if network.actor is None:
        raise TypeError(
            f"This needs an actor with a distribution, and {type(network.module).__name__} has none. "
            "Wrap the network in a ProbabilisticActor."
        )
    return network.actor


def joint(per_head: Sequence[Tensor], ndim: int | None = None) -> Tensor:
    """Add up the heads' log-probabilities or entropies, each over its dimensions past the first ``ndim``."""
    total, *others = [
        head.flatten(ndim).sum(-1) if ndim is not None and head.ndim > ndim else head for head in per_head
    ]
    for other in others:
        same_shape(first_head=total, other_head=other)
        total = total + other
    return total


def _renames(heads: list[Key], given: Sequence[Key] | None) -> dict[Key, Key]:
    """Return the batch's key for each head, unless ``given`` names just the heads or groups that hold them."""
    if given is None or all(overlap([head], given) for head in heads):
        return {}
    if len(given) != len(heads):
        raise KeyError(f"The actor chooses {heads}, but set_keys was given the actions {given}.")
    return dict(zip(heads, given, strict=True))


def _log_prob(head: Distribution, key: Key, action: Tensor) -> Tensor:
    expected = (*head.batch_shape, *head.event_shape)
    # A one-hot action has one dimension more than its distribution declares.
    if tuple(action.shape[: len(expected)]) == expected:
        log_prob = head.log_prob(action)
        if log_prob.shape == head.batch_shape:
            return log_prob
    raise RuntimeError(
        f"{key!r} has shape {tuple(action.shape)}, but the actor's {type(head).__name__} "
        f"is over actions of shape {expected}."
    )


def _entropy(head: Distribution, samples: int) -> Tensor:
    inner = head.base_dist if isinstance(head, Independent) else head
    if type(inner).entropy is not Distribution.entropy:
        return head.entropy()
    if samples == 1 and head.has_rsample:
        return -sample_with_log_prob(head)[1]
    log_prob = sample_with_log_prob(head, (samples,))[1]
    if not head.has_rsample:
        # No gradient passes through such a sample, so the score function supplies it.
        log_prob = log_prob.detach() * (1 + (log_prob - log_prob.detach()))
    return -log_prob.mean(0)
