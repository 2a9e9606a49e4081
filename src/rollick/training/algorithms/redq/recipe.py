from torch import Tensor

from rollick.objectives import REDQLoss, SoftUpdate
from rollick.training import Agent, Algorithm, Batch, Learner, OffPolicyLoop, SquashedGaussianHead, Stage
from rollick.training.algorithms import REDQSettings


class REDQ(Algorithm):
    """SAC with many critics, of which each target uses a random few. Its settings are `REDQSettings`.

    Chen et al. (2021), "Randomized Ensembled Double Q-Learning: Learning Fast Without a Model".
    """

    settings_class = REDQSettings
    head = SquashedGaussianHead

    def make_loop(self, agent: Agent) -> OffPolicyLoop:
        settings = self.settings
        loss = REDQLoss(
            agent.actor,
            [agent.action_critic() for _ in range(settings.critics)],
            num_qvalue_nets=settings.critics,
            sub_sample_len=settings.target_critics,
            loss_function="l2",
            alpha_init=settings.initial_alpha,
            min_alpha=None,
            max_alpha=None,
            fixed_alpha=not settings.learn_alpha,
        )
        loss.make_value_estimator(gamma=settings.gamma)

        def actor_terms(batch: Batch) -> dict[str, Tensor]:
            term, diagnostics = loss.actor_loss(batch)
            log_prob = diagnostics["action_log_prob_actor"]
            loss_alpha = loss.alpha_loss(log_prob).mean()
            return {
                "loss_actor": term,
                "loss_alpha": loss_alpha,
                "alpha": loss.alpha,
                "entropy": -log_prob.mean(),
            }

        def critic_terms(batch: Batch) -> dict[str, Tensor]:
            term, diagnostics = loss.qvalue_loss(batch)
            batch["td_error"] = diagnostics["td_error"]
            return {"loss_qvalue": term}

        stages = [
            Stage(actor_terms, [*agent.actor.parameters(), loss.log_alpha], every=settings.policy_delay),
            Stage(critic_terms, loss.qvalue_network_params.parameters()),
        ]
        learner = Learner(settings, loss, stages=stages, targets=SoftUpdate(loss, tau=settings.tau))
        return OffPolicyLoop(agent, learner, td_error_is_squared=True)
