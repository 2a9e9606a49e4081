"""SAC on Pendulum, with an optimiser each for the actor, the critics and the temperature."""

import torch
from tensordict.nn import TensorDictModule
from torch import nn

from rollick import capture
from rollick.collectors import Collector
from rollick.data import LazyTensorStorage, TensorDictReplayBuffer
from rollick.envs import ExplorationType, GymEnv, set_exploration_type
from rollick.modules import MLP, NormalParamExtractor, ProbabilisticActor, TanhNormal, ValueOperator
from rollick.objectives import SACLoss, SoftUpdate


def main(total_frames=8_000, seed=0, adam=torch.optim.Adam):
    """Train, and return the mean return of ten deterministic episodes. rollick's FlatAdam is a faster ``adam``."""
    torch.manual_seed(seed)
    env = GymEnv("Pendulum-v1")
    env.set_seed(seed)
    network = nn.Sequential(MLP(3, 2, num_cells=[64, 64], activation_class=nn.ReLU), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(network, in_keys=["observation"], out_keys=["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=env.action_spec,
        distribution_class=TanhNormal,
        distribution_kwargs={"low": -2.0, "high": 2.0},
    )
    critic = ValueOperator(MLP(4, 1, num_cells=[64, 64], activation_class=nn.ReLU), ["observation", "action"])
    loss = SACLoss(actor, critic, loss_function="l2")
    loss.make_value_estimator(gamma=0.98)
    updater = SoftUpdate(loss, tau=0.02)
    # The loss trains copies of the critic, so the optimiser gets those, and not critic.parameters().
    trained = [
        loss.actor_network_params.values(True, True),
        loss.qvalue_network_params.values(True, True),
        [loss.log_alpha],
    ]
    optimizers = [adam(list(parameters), lr=2e-3) for parameters in trained]

    @capture
    def update(batch):
        terms = loss(batch)
        (terms["loss_actor"] + terms["loss_qvalue"] + terms["loss_alpha"]).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        updater.step()

    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(total_frames), batch_size=128)
    collector = Collector(env, actor, frames_per_batch=50, total_frames=total_frames)
    for steps in collector:
        buffer.extend(steps)
        for _ in range(50):
            update(buffer.sample())

    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        score = sum(env.rollout(200, actor)["next", "reward"].sum().item() for _ in range(10)) / 10
    collector.shutdown()
    return score


if __name__ == "__main__":
    print(f"Mean return: {main():.0f}")
