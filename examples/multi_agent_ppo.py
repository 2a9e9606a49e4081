"""Multi-agent PPO on PettingZoo: three agents share a policy, and a critic that sees them all.

Needs rollick's ``pettingzoo`` extra, and ``pip install mpe2``.
"""

import torch
from mpe2 import simple_spread_v4
from tensordict.nn import TensorDictModule

from rollick import capture
from rollick.collectors import Collector
from rollick.envs import ExplorationType, PettingZooWrapper, SerialEnv, set_exploration_type
from rollick.modules import MultiAgentMLP, ProbabilisticActor
from rollick.objectives import ClipPPOLoss, ValueEstimators

AGENTS, SEEN, MOVES = 3, 18, 5


def make_env():
    return PettingZooWrapper(simple_spread_v4.parallel_env(N=AGENTS))


def network(outputs, centralized, out_key):
    mlp = MultiAgentMLP(SEEN, outputs, AGENTS, centralized=centralized, share_params=True, num_cells=[64, 64])
    return TensorDictModule(mlp, in_keys=[("agent", "observation")], out_keys=[("agent", out_key)])


def main(total_frames=100_000, seed=0):
    """Train, and return an agent's mean return over twenty greedy episodes."""
    torch.manual_seed(seed)
    actor = ProbabilisticActor(
        network(MOVES, centralized=False, out_key="logits"),
        in_keys=[("agent", "logits")],
        out_keys=[("agent", "action")],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    critic = network(1, centralized=True, out_key="state_value")
    loss = ClipPPOLoss(actor, critic, normalize_advantage=True, normalize_advantage_exclude_dims=(-2,))
    names = {"reward": "reward", "done": "done", "terminated": "terminated", "value": "state_value"}
    names |= {"action": "action", "sample_log_prob": "action_log_prob"}
    loss.set_keys(**{role: ("agent", name) for role, name in names.items()})
    loss.make_value_estimator(ValueEstimators.GAE, gamma=0.9, lmbda=0.9)
    optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3)

    @capture
    def update(minibatch):
        terms = loss(minibatch)
        optimizer.zero_grad()
        (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
        optimizer.step()

    collector = Collector(SerialEnv(8, make_env), actor, frames_per_batch=1000, total_frames=total_frames)
    collector.set_seed(seed)
    for batch in collector:
        with torch.no_grad():
            steps = loss.value_estimator(batch).reshape(-1)
        for _ in range(8):
            for rows in torch.randperm(len(steps)).split(250):
                update(steps[rows])
    collector.shutdown()

    env = make_env()
    env.set_seed(seed)
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        rewards = [env.rollout(25, actor)["next", "agent", "reward"] for _ in range(20)]
    return torch.stack(rewards).sum(1).mean().item()


if __name__ == "__main__":
    print(f"Mean return: {main():.1f}")
