from rollick.modules import EGreedyModule
from rollick.objectives import DistributionalDQNLoss, DQNLoss, HardUpdate
from rollick.training import Agent, Algorithm, Learner, OffPolicyLoop, QValueHead
from rollick.training.algorithms import DQNSettings


class DQN(Algorithm):
    """Deep Q-learning. Its settings are `DQNSettings`.

    By default it uses double Q-learning (van Hasselt et al., 2016). Its head may be dueling (Wang et al., 2016),
    distributional (Bellemare et al., 2017), or both.

    Mnih et al. (2015), "Human-Level Control through Deep Reinforcement Learning".
    """

    settings_class = DQNSettings
    head = QValueHead

    def make_loop(self, agent: Agent) -> OffPolicyLoop:
        settings = self.settings
        loss: DQNLoss | DistributionalDQNLoss
        if settings.distributional:
            loss = DistributionalDQNLoss(agent.actor, gamma=settings.gamma)
        else:
            loss = DQNLoss(
                agent.actor,
                loss_function=settings.loss_function,
                double_dqn=settings.double_dqn,
                action_space="categorical",
            )
            loss.make_value_estimator(gamma=settings.gamma)
        targets = HardUpdate(loss, value_network_update_interval=settings.target_interval)
        exploration = EGreedyModule(
            agent.action_spec,
            eps_end=settings.final_epsilon,
            annealing_num_steps=settings.exploration_frames,
            action_mask_key=agent.mask_key,
        )
        learner = Learner(settings, loss, targets=targets)
        return OffPolicyLoop(agent, learner, exploration, td_error_is_squared=not settings.distributional)
