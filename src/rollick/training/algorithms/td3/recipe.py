from collections.abc import Callable

from torch import Tensor

from rollick.modules import AdditiveGaussianModule
from rollick.objectives import SoftUpdate, TD3Loss
from rollick.training import Agent, Algorithm, Batch, DeterministicHead, Learner, OffPolicyLoop, Stage
from rollick.training.algorithms import TD3Settings


class TD3(Algorithm):
    """Twin delayed DDPG. Its settings are `TD3Settings`.

    Fujimoto et al. (2018), "Addressing Function Approximation Error in Actor-Critic Methods".
    """

    settings_class = TD3Settings
    head = DeterministicHead

    def make_loop(self, agent: Agent) -> OffPolicyLoop:
        learner, sigma = self.make_learner(agent, TD3Loss), self.settings.exploration_noise
        exploration = AdditiveGaussianModule(agent.action_spec, sigma_init=sigma, sigma_end=sigma, safe=True)
        return OffPolicyLoop(agent, learner, exploration, td_error_is_squared=True)

    def make_learner(self, agent: Agent, make_loss: Callable[..., TD3Loss]) -> Learner:
        """Return TD3's `Learner`, which updates the actor once for every ``policy_delay`` updates of the critics.

        Args:
            agent: The untrained policy.
            make_loss: `TD3Loss`, or a variant that takes its arguments.
        """
        settings = self.settings
        loss = make_loss(
            agent.actor,
            [agent.action_critic(), agent.action_critic()],
            bounds=(-1.0, 1.0),
            policy_noise=settings.target_noise,
            noise_clip=settings.target_noise_clip,
            loss_function="l2",
        )
        loss.make_value_estimator(gamma=settings.gamma)

        def critic_terms(batch: Batch) -> dict[str, Tensor]:
            term, diagnostics = loss.value_loss(batch)
            batch["td_error"] = diagnostics["td_error"].amax(0)
            return {"loss_qvalue": term}

        def actor_terms(batch: Batch) -> dict[str, Tensor]:
            return {"loss_actor": loss.actor_loss(batch)[0]}

        stages = [
            Stage(critic_terms, loss.qvalue_network_params.parameters()),
            Stage(actor_terms, agent.actor.parameters(), every=settings.policy_delay),
        ]
        return Learner(settings, loss, stages=stages, targets=SoftUpdate(loss, tau=settings.tau))
