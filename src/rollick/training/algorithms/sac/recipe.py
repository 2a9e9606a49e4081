from typing import Any

from torch import Tensor

from rollick.objectives import DiscreteSACLoss, SACLoss, SoftUpdate
from rollick.training import (
    Agent,
    Algorithm,
    Batch,
    CategoricalHead,
    Learner,
    OffPolicyLoop,
    SquashedGaussianHead,
    Stage,
)
from rollick.training.algorithms import SACSettings


class SAC(Algorithm):
    """Soft actor-critic with a learned temperature. Its settings are `SACSettings`.

    Haarnoja et al. (2018), "Soft Actor-Critic Algorithms and Applications". For discrete actions, Christodoulou
    (2019), "Soft Actor-Critic for Discrete Action Settings".
    """

    settings_class = SACSettings
    head = SquashedGaussianHead, CategoricalHead

    def make_loop(self, agent: Agent) -> OffPolicyLoop:
        settings, critics = self.settings, range(self.settings.critics)
        options: dict[str, Any] = {
            "num_qvalue_nets": settings.critics,
            "loss_function": "l2",
            "alpha_init": settings.initial_alpha,
            "fixed_alpha": not settings.learn_alpha,
        }
        loss: SACLoss | DiscreteSACLoss
        if agent.actions.numbers:
            loss = SACLoss(agent.actor, [agent.action_critic() for _ in critics], **options)
        else:
            loss = DiscreteSACLoss(
                agent.actor,
                [agent.choice_critic("action_value") for _ in critics],
                action_space="categorical",
                num_actions=agent.actions.options[0],
                target_entropy_weight=settings.entropy_share,
                **options,
            )
        loss.make_value_estimator(gamma=settings.gamma)

        def masked_terms(batch: Batch) -> dict[Any, Tensor]:
            # The target goes by the allowed options. One out of reach would raise the temperature for ever.
            terms, most_entropy = loss.terms(batch), batch[mask_key].float().sum(-1).clamp(min=1).log().mean()
            return terms | {
                "loss_alpha": loss.log_alpha * (terms["entropy"] - settings.entropy_share * most_entropy)
            }

        mask_key = agent.mask_key or ""
        stages = [Stage(masked_terms, loss.parameters())] if mask_key else []
        return OffPolicyLoop(
            agent, Learner(settings, loss, stages=stages, targets=SoftUpdate(loss, tau=settings.tau))
        )

    @classmethod
    def without_effect(cls, agent: Agent) -> dict[str, str]:
        return {"entropy_share": "the actions are continuous"} if agent.actions.numbers else {}
