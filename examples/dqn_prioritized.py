"""Double DQN on CartPole, with three-step returns and prioritized replay."""

import torch
from tensordict.nn import TensorDictSequential
from torch import nn

from rollick import capture
from rollick.collectors import Collector
from rollick.data import LazyTensorStorage, MultiStep, TensorDictPrioritizedReplayBuffer
from rollick.envs import ExplorationType, GymEnv, set_exploration_type
from rollick.modules import MLP, EGreedyModule, QValueActor
from rollick.objectives import DQNLoss, SoftUpdate

GAMMA = 0.99


def main(total_frames=30_000, seed=0):
    """Train, and return the mean return of ten greedy episodes."""
    torch.manual_seed(seed)
    env = GymEnv("CartPole-v1")
    env.set_seed(seed)
    actor = QValueActor(MLP(4, 2, num_cells=[128, 128], activation_class=nn.ReLU), spec=env.action_spec)
    explorer = EGreedyModule(env.action_spec, eps_end=0.05, annealing_num_steps=max(total_frames // 4, 1))
    collector = Collector(
        env,
        TensorDictSequential(actor, explorer),
        frames_per_batch=100,
        total_frames=total_frames,
        postproc=MultiStep(GAMMA, n_steps=3),  # the loss discounts each row by its "steps_to_next_obs"
    )
    buffer = TensorDictPrioritizedReplayBuffer(
        alpha=0.3,  # "td_error" is a squared error, so this is the paper's 0.6
        beta=0.4,
        storage=LazyTensorStorage(total_frames),
        batch_size=128,
    )
    loss = DQNLoss(actor, action_space=env.action_spec, double_dqn=True)
    loss.make_value_estimator(gamma=GAMMA)
    updater = SoftUpdate(loss, tau=0.02)
    optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3)

    @capture
    def update(batch):
        loss(batch)["loss"].backward()  # reads "priority_weight", and writes "td_error"
        optimizer.step()
        optimizer.zero_grad()
        updater.step()

    frames = 0
    for steps in collector:
        buffer.extend(steps)
        explorer.step(steps.numel())
        frames += steps.numel()
        buffer.sampler.beta = 0.4 + 0.6 * frames / total_frames
        optimizer.param_groups[0]["lr"] = 1e-3 * max(1 - frames / total_frames, 0)
        for _ in range(25):
            batch = buffer.sample()
            update(batch)
            buffer.update_tensordict_priority(batch)

    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        score = sum(env.rollout(500, actor)["next", "reward"].sum().item() for _ in range(10)) / 10
    collector.shutdown()
    return score


if __name__ == "__main__":
    print(f"Mean return: {main():.0f} of 500")
