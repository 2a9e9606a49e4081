from rollick.objectives import ReinforceLoss
from rollick.training import Agent, Algorithm, Learner, OnPolicyLoop, StochasticHead
from rollick.training.algorithms import ReinforceSettings


class Reinforce(Algorithm):
    """REINFORCE with a learned baseline. Its settings are `ReinforceSettings`.

    Where a batch ends in mid-episode, the baseline's value also stands in for the rewards that would have followed.

    Williams (1992), "Simple Statistical Gradient-Following Algorithms for Connectionist Reinforcement Learning".
    """

    settings_class = ReinforceSettings
    head = StochasticHead

    def make_loop(self, agent: Agent) -> OnPolicyLoop:
        baseline = agent.state_critic()
        return OnPolicyLoop(agent, baseline, Learner(self.settings, ReinforceLoss(agent.actor, baseline)))
