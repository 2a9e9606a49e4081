from torch import Tensor

from rollick.objectives import CQLLoss, DiscreteCQLLoss, SoftUpdate
from rollick.training import (
    Agent,
    Algorithm,
    Batch,
    Learner,
    OfflineLoop,
    QValueHead,
    SquashedGaussianHead,
    Stage,
)
from rollick.training.algorithms import CQLSettings


class CQL(Algorithm):
    """Conservative Q-learning from a dataset. Its settings are `CQLSettings`.

    It builds on SAC for continuous actions, and on DQN for discrete ones.

    Kumar et al. (2020), "Conservative Q-Learning for Offline Reinforcement Learning".
    """

    settings_class = CQLSettings
    head = SquashedGaussianHead, QValueHead

    def make_loop(self, agent: Agent) -> OfflineLoop:
        return OfflineLoop(agent, self.on_sac(agent) if agent.actions.numbers else self.on_dqn(agent))

    def on_sac(self, agent: Agent) -> Learner:
        """Return the `Learner` for an ``agent`` with continuous actions."""
        settings = self.settings
        loss = CQLLoss(
            agent.actor,
            [agent.action_critic(), agent.action_critic()],
            loss_function="l2",
            min_q_weight=settings.conservative_weight,
            num_random=settings.sampled_actions,
        )
        loss.make_value_estimator(gamma=settings.gamma)
        # The loss also offers behaviour cloning, as an alternative to the actor's own term.
        return Learner(settings, loss, ignored=["loss_actor_bc"], targets=SoftUpdate(loss, tau=settings.tau))

    def on_dqn(self, agent: Agent) -> Learner:
        """Return the `Learner` for an ``agent`` with discrete actions."""
        settings = self.settings
        loss = DiscreteCQLLoss(agent.actor, loss_function="l2", double_dqn=True, action_space="categorical")
        loss.make_value_estimator(gamma=settings.gamma)

        def weighted_terms(batch: Batch) -> dict[str, Tensor]:
            terms = loss.terms(batch)
            return {
                "loss_qvalue": terms["loss_qvalue"],
                "loss_cql": settings.conservative_weight * terms["loss_cql"],
            }

        stages = [Stage(weighted_terms, loss.parameters())]
        return Learner(settings, loss, stages=stages, targets=SoftUpdate(loss, tau=settings.tau))

    @classmethod
    def without_effect(cls, agent: Agent) -> dict[str, str]:
        return (
            {} if agent.actions.numbers else {"sampled_actions": "the penalty sums over all discrete actions"}
        )
