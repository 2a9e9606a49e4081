from dataclasses import replace
from functools import partial

from torch import Tensor, cat, nn

from rollick.modules import BatchRenorm1d
from rollick.objectives import CrossQLoss
from rollick.training import (
    Agent,
    Algorithm,
    Batch,
    Learner,
    OffPolicyLoop,
    SquashedGaussianHead,
    Stage,
    make_mlp,
)
from rollick.training.algorithms import CrossQSettings


class RenormalizedCritic(nn.Module):
    """An MLP with batch renormalisation before each linear layer."""

    def __init__(self, settings: CrossQSettings, inputs: int) -> None:
        super().__init__()
        wide = replace(
            settings, hidden_sizes=tuple(settings.critic_width * size for size in settings.hidden_sizes)
        )
        self.layers = nn.Sequential()
        for layer in make_mlp(wide, inputs, 1):
            if isinstance(layer, nn.Linear):
                self.layers.append(BatchRenorm1d(layer.in_features, warmup_steps=100_000))
            self.layers.append(layer)

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        return self.layers(cat([features, action], -1))


class CrossQ(Algorithm):
    """SAC with batch renormalisation in place of target networks. Its settings are `CrossQSettings`.

    Only the critics are normalised here, so the policy is a plain MLP.

    Bhatt et al. (2024), "CrossQ: Batch Normalization in Deep Reinforcement Learning for Greater Sample Efficiency
    and Simplicity".
    """

    settings_class = CrossQSettings
    head = SquashedGaussianHead

    def make_loop(self, agent: Agent) -> OffPolicyLoop:
        settings = self.settings
        loss = CrossQLoss(
            agent.actor,
            [agent.action_critic(partial(RenormalizedCritic, settings)) for _ in range(settings.critics)],
            num_qvalue_nets=settings.critics,
            loss_function="l2",
            alpha_init=settings.initial_alpha,
            fixed_alpha=not settings.learn_alpha,
        )
        loss.make_value_estimator(gamma=settings.gamma)

        def critic_terms(batch: Batch) -> dict[str, Tensor]:
            term, diagnostics = loss.qvalue_loss(batch)
            batch["td_error"] = diagnostics["td_error"]
            return {"loss_qvalue": term}

        def actor_terms(batch: Batch) -> dict[str, Tensor]:
            term, diagnostics = loss.actor_loss(batch)
            log_prob = diagnostics["log_prob"]
            loss_alpha = loss.alpha_loss(log_prob)
            return {
                "loss_actor": term,
                "loss_alpha": loss_alpha,
                "alpha": loss.alpha,
                "entropy": -log_prob.mean(),
            }

        stages = [
            Stage(critic_terms, loss.qvalue_network_params.parameters()),
            Stage(actor_terms, [*agent.actor.parameters(), loss.log_alpha], every=settings.policy_delay),
        ]
        return OffPolicyLoop(agent, Learner(settings, loss, stages=stages, betas=(0.5, 0.999)))
