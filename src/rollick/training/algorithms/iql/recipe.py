from typing import Any

from rollick.objectives import DiscreteIQLLoss, IQLLoss, SoftUpdate
from rollick.training import Agent, Algorithm, CategoricalHead, GaussianHead, Learner, OfflineLoop
from rollick.training.algorithms import IQLSettings


class IQL(Algorithm):
    """Implicit Q-learning from a dataset. Its settings are `IQLSettings`.

    Kostrikov et al. (2022), "Offline Reinforcement Learning with Implicit Q-Learning".
    """

    settings_class = IQLSettings
    # Not squashed: through a tanh, actions at their bounds would be fitted at infinity.
    head = GaussianHead, CategoricalHead

    def make_loop(self, agent: Agent) -> OfflineLoop:
        settings, is_discrete = self.settings, not agent.actions.numbers
        make_critic = agent.choice_critic if is_discrete else agent.action_critic
        networks = agent.actor, [make_critic(), make_critic()], agent.state_critic(shares_encoder=False)
        options: dict[str, Any] = {
            "loss_function": "l2",
            "temperature": settings.inverse_temperature,
            "expectile": settings.expectile,
        }
        loss = (
            DiscreteIQLLoss(*networks, action_space="categorical", **options)
            if is_discrete
            else IQLLoss(*networks, **options)
        )
        loss.make_value_estimator(gamma=settings.gamma)
        return OfflineLoop(agent, Learner(settings, loss, targets=SoftUpdate(loss, tau=settings.tau)))
