from functools import partial

from rollick.objectives import TD3BCLoss
from rollick.training import Agent, Algorithm, DeterministicHead, OfflineLoop
from rollick.training.algorithms import TD3, TD3BCSettings


class TD3BC(Algorithm):
    """TD3 from a dataset, with a term that keeps the actor near its actions. Its settings are `TD3BCSettings`.

    Fujimoto and Gu (2021), "A Minimalist Approach to Offline Reinforcement Learning".
    """

    settings_class = TD3BCSettings
    head = DeterministicHead

    def make_loop(self, agent: Agent) -> OfflineLoop:
        make_loss = partial(TD3BCLoss, alpha=self.settings.value_weight)
        return OfflineLoop(agent, TD3(self.settings).make_learner(agent, make_loss))
