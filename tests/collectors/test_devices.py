import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn

from rollick.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from rollick.data import LazyTensorStorage, TensorDictReplayBuffer
from rollick.envs import GymEnv
from tests import simulated_device


class Heads(nn.Linear):
    def forward(self, observation):
        action = super().forward(observation)
        return action > 0, action, action.argmax(-1), action.double().expand(3)


def collect_and_store_there():
    policy = TensorDictModule(Heads(3, 1), ["observation"], ["flag", "action", "choice", "wide"])
    collector = Collector(GymEnv("Pendulum-v1"), policy, frames_per_batch=5, policy_device="sim")
    with simulated_device.counting() as counts:
        batch = collector.next()
    assert counts["to host"] == 5
    for step in batch:
        expected = policy(step.select("observation")).detach()
        torch.testing.assert_close(step.select(*expected.keys()), expected)

    saved, loaded = (TensorDictReplayBuffer(storage=LazyTensorStorage(9, device="auto")) for _ in range(2))
    saved.extend(batch.select("action").to("sim"))
    loaded.load_state_dict(saved.state_dict())
    assert loaded.sample(2)["action"].device.type == "sim"


def test_outputs_come_to_the_host_together_and_a_loaded_buffer_goes_back_to_its_device():
    simulated_device.run(collect_and_store_there)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", [MultiSyncCollector, MultiAsyncCollector])
@pytest.mark.parametrize("policy_device", ["cpu", "cuda"])
def test_workers_act_with_the_weights_that_a_learner_has_on_cuda(kind, policy_device):
    policy = TensorDictModule(nn.Linear(3, 1), ["observation"], ["action"]).cuda()
    devices = {"policy_device": policy_device, "storing_device": "cuda"}
    collector = kind([lambda: GymEnv("Pendulum-v1")] * 2, policy, frames_per_batch=8, **devices)
    try:
        nn.init.constant_(policy.module.weight, 0.1)
        collector.update_policy_weights_()
        batch = [collector.next() for _ in range(6)][-1]
        torch.testing.assert_close(batch["action"], policy.module(batch["observation"]))
    finally:
        collector.shutdown()
