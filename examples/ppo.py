"""PPO on CartPole, as a hand-written loop. With ``torchrl`` in the imports and no ``capture``, it runs there too."""

import torch
from tensordict.nn import TensorDictModule

from rollick import capture
from rollick.collectors import Collector
from rollick.envs import ExplorationType, GymEnv, SerialEnv, set_exploration_type
from rollick.modules import MLP, OneHotCategorical, ProbabilisticActor, ValueOperator
from rollick.objectives import ClipPPOLoss
from rollick.objectives.value import GAE


def main(total_frames=102_400, seed=0, adam=torch.optim.Adam):
    """Train, and return the mean return of ten greedy episodes. rollick's FlatAdam is a faster ``adam``."""
    torch.manual_seed(seed)
    actor = ProbabilisticActor(
        TensorDictModule(MLP(4, 2, num_cells=[64, 64]), in_keys=["observation"], out_keys=["logits"]),
        in_keys=["logits"],
        distribution_class=OneHotCategorical,
        return_log_prob=True,
    )
    critic = ValueOperator(MLP(4, 1, num_cells=[64, 64]), in_keys=["observation"])
    advantage = GAE(gamma=0.98, lmbda=0.8, value_network=critic)
    loss = ClipPPOLoss(actor, critic, entropy_bonus=False, loss_critic_type="l2", normalize_advantage=True)
    optimizer = adam(loss.parameters(), lr=1e-3)

    @capture  # records the whole update once, and replays it as native code
    def update(steps, rows):
        terms = loss(steps[rows])
        optimizer.zero_grad()
        (terms["loss_objective"] + terms["loss_critic"]).backward()
        torch.nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
        optimizer.step()

    envs = SerialEnv(8, lambda: GymEnv("CartPole-v1"))
    envs.set_seed(seed)
    collector = Collector(envs, actor, frames_per_batch=512, total_frames=total_frames)
    for number, batch in enumerate(collector):  # of shape [8 envs, 64 steps]
        optimizer.param_groups[0]["lr"] = 1e-3 * (1 - 512 * number / total_frames)
        with torch.no_grad():
            steps = advantage(batch).reshape(-1)
        for _ in range(20):
            for rows in torch.randperm(len(steps)).split(256):
                update(steps, rows)
    collector.shutdown()

    env = GymEnv("CartPole-v1")
    env.set_seed(seed)
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        return sum(env.rollout(500, actor)["next", "reward"].sum().item() for _ in range(10)) / 10


if __name__ == "__main__":
    print(f"Mean return: {main():.0f} of 500")
