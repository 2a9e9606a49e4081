from rollick.objectives import ClipPPOLoss
from rollick.training import Agent, Algorithm, Learner, OnPolicyLoop, StochasticHead
from rollick.training.algorithms import PPOSettings


class PPO(Algorithm):
    """Proximal policy optimisation, with a clipped objective. Its settings are `PPOSettings`.

    Schulman et al. (2017), "Proximal Policy Optimization Algorithms".
    """

    settings_class = PPOSettings
    head = StochasticHead

    def make_loop(self, agent: Agent) -> OnPolicyLoop:
        settings, critic = self.settings, agent.state_critic()
        loss = ClipPPOLoss(
            agent.actor,
            critic,
            clip_epsilon=settings.clip_epsilon,
            entropy_bonus=settings.entropy_coeff > 0,
            entropy_coeff=settings.entropy_coeff,
            critic_coeff=settings.critic_coeff,
            loss_critic_type="l2",
            normalize_advantage=settings.normalize_advantage,
        )
        learner = Learner(settings, loss, scheduled=["clip_epsilon"] if settings.schedule_clip else [])
        return OnPolicyLoop(agent, critic, learner)
