from rollick.objectives import BCLoss
from rollick.training import Agent, Algorithm, Learner, OfflineLoop, StochasticHead
from rollick.training.algorithms import BCSettings


class BC(Algorithm):
    """Behavioural cloning, which maximises the likelihood of a dataset's actions. Its settings are `BCSettings`.

    Pomerleau (1991), "Efficient Training of Artificial Neural Networks for Autonomous Navigation".
    """

    settings_class = BCSettings
    head = StochasticHead

    def make_loop(self, agent: Agent) -> OfflineLoop:
        return OfflineLoop(agent, Learner(self.settings, BCLoss(agent.actor)))
