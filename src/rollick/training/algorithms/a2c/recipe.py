from rollick.objectives import A2CLoss
from rollick.training import Agent, Algorithm, Learner, OnPolicyLoop, StochasticHead
from rollick.training.algorithms import A2CSettings


class A2C(Algorithm):
    """Advantage actor-critic, the synchronous form of A3C. Its settings are `A2CSettings`.

    Mnih et al. (2016), "Asynchronous Methods for Deep Reinforcement Learning".
    """

    settings_class = A2CSettings
    head = StochasticHead

    def make_loop(self, agent: Agent) -> OnPolicyLoop:
        settings, critic = self.settings, agent.state_critic()
        loss = A2CLoss(
            agent.actor,
            critic,
            entropy_bonus=settings.entropy_coeff > 0,
            entropy_coeff=settings.entropy_coeff,
            critic_coeff=settings.critic_coeff,
            loss_critic_type="l2",
        )
        return OnPolicyLoop(agent, critic, Learner(settings, loss))
