from rollick.modules import AdditiveGaussianModule
from rollick.objectives import DDPGLoss, SoftUpdate
from rollick.training import Agent, Algorithm, DeterministicHead, Learner, OffPolicyLoop
from rollick.training.algorithms import DDPGSettings


class DDPG(Algorithm):
    """Deep deterministic policy gradient, with Gaussian exploration. Its settings are `DDPGSettings`.

    Lillicrap et al. (2016), "Continuous Control with Deep Reinforcement Learning".
    """

    settings_class = DDPGSettings
    head = DeterministicHead

    def make_loop(self, agent: Agent) -> OffPolicyLoop:
        settings, sigma = self.settings, self.settings.exploration_noise
        loss = DDPGLoss(agent.actor, agent.action_critic(), delay_actor=True)
        loss.make_value_estimator(gamma=settings.gamma)
        learner = Learner(settings, loss, targets=SoftUpdate(loss, tau=settings.tau))
        exploration = AdditiveGaussianModule(agent.action_spec, sigma_init=sigma, sigma_end=sigma, safe=True)
        return OffPolicyLoop(agent, learner, exploration, td_error_is_squared=True)
