from functools import partial

from rollick.objectives import SoftUpdate, TQCLoss
from rollick.training import Agent, Algorithm, Learner, OffPolicyLoop, SquashedGaussianHead, make_mlp
from rollick.training.algorithms import TQCSettings


class TQC(Algorithm):
    """SAC with critics that give quantiles, of which the target drops the highest. Its settings are `TQCSettings`.

    Kuznetsov et al. (2020), "Controlling Overestimation Bias with Truncated Mixture of Continuous Distributional
    Quantile Critics".
    """

    settings_class = TQCSettings
    head = SquashedGaussianHead

    def make_loop(self, agent: Agent) -> OffPolicyLoop:
        settings = self.settings
        network = partial(make_mlp, settings, outputs=settings.quantiles)
        loss = TQCLoss(
            agent.actor,
            [agent.action_critic(network) for _ in range(settings.critics)],
            num_qvalue_nets=settings.critics,
            top_quantiles_to_drop_per_net=settings.dropped_quantiles,
            alpha_init=settings.initial_alpha,
            fixed_alpha=not settings.learn_alpha,
        )
        loss.make_value_estimator(gamma=settings.gamma)
        return OffPolicyLoop(agent, Learner(settings, loss, targets=SoftUpdate(loss, tau=settings.tau)))
