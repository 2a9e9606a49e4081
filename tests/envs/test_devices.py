"""Envs and transforms on an accelerator, simulated or real, give what they give on the CPU."""

import itertools

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from rollick import envs
from rollick.collectors import Collector
from rollick.data import Bounded, Composite, Unbounded
from tests import simulated_device

SEEN = ["observation"]
TRANSFORMS = [
    envs.Compose,
    envs.DoubleToFloat,
    lambda: envs.RewardScaling(1.0, 0.1),
    lambda: envs.RewardClipping(-0.5, 0.5),
    lambda: envs.ObservationNorm(0.5, 2.0, SEEN, standard_normal=True),
    lambda: envs.VecNorm(),
    lambda: envs.Compose(
        envs.StepCounter(3), envs.RewardSum(), envs.InitTracker(), envs.VecNorm(["observation"])
    ),
    lambda: envs.Compose(envs.StepCounter(), envs.ClipTransform(["step_count"], ["few"], high=2)),
    lambda: envs.Compose(envs.CatFrames(2, -1, SEEN), envs.TensorDictPrimer(memory=Unbounded(3))),
    lambda: envs.Compose(
        envs.SignTransform(["reward"]),
        envs.VecNormV2(SEEN, reduce_batch_dims=True),
        envs.FiniteTensorDictCheck(),
    ),
]


def float64_pendulum(device):
    env = gymnasium.wrappers.DtypeObservation(gymnasium.make("Pendulum-v1", max_episode_steps=4), np.float64)
    return envs.GymWrapper(env, device=device)


class Drift(envs.EnvBase):
    """Two rows of different lengths, whose tensors stay on the device."""

    def __init__(self, device):
        super().__init__(device=device, batch_size=(2,))
        self.observation_spec_unbatched = Composite(observation=Unbounded(1))
        self.action_spec_unbatched = Bounded(-1, 1, (1,))

    def _reset(self, tensordict):
        return TensorDict(observation=torch.tensor([[1.0], [2.0]], device=self.device), batch_size=[2])

    def _step(self, tensordict):
        moved = torch.arange(1.0, 3.0, device=self.device)[:, None] + tensordict["action"]
        return TensorDict(observation=moved, reward=-moved, terminated=moved > 2.2, batch_size=[2])

    def _set_seed(self, seed):
        pass


def rollout_of(env):
    env.set_seed(0)
    return env.rollout(5, break_when_any_done=False)


def run_envs_on(accelerator):
    def two_rows(device):
        return envs.SerialEnv(2, lambda: float64_pendulum(device))

    ways = (
        (float64_pendulum, True),
        (two_rows, False),
        (Drift, True),
    )  # and whether it moves once it is made
    for (make, moves), transform in itertools.product(ways, TRANSFORMS):
        expected = rollout_of(envs.TransformedEnv(make("cpu"), transform()))
        env = envs.TransformedEnv(make("cpu" if moves else accelerator), transform())
        env = env.to(accelerator) if moves else env
        steps = rollout_of(env)
        for key, value in expected.items(True, True):
            assert steps[key].device.type == accelerator
            torch.testing.assert_close(steps[key].cpu(), value, check_dtype=False, rtol=1e-4, atol=1e-4)
        envs.check_env_specs(env)

    for make, keys in itertools.product((float64_pendulum, Drift), (None, SEEN)):
        expected = rollout_of(envs.TransformedEnv(make("cpu"), envs.RewardSum()))
        moving = envs.Compose(envs.DeviceCastTransform(accelerator, in_keys=keys), envs.RewardSum())
        env = envs.TransformedEnv(make("cpu"), moving)
        assert env.device is None if keys else env.device.type == accelerator
        steps = rollout_of(env) if keys is None else env.rollout(3)
        assert steps["observation"].device.type == accelerator and steps["action"].is_cpu == bool(keys)
        if keys is None:
            torch.testing.assert_close(
                steps["episode_reward"].cpu(),
                expected["episode_reward"],
                check_dtype=False,
                rtol=1e-4,
                atol=1e-4,
            )

    policy = TensorDictModule(lambda seen: seen[..., :1].float(), SEEN, ["action"])
    devices = {"policy_device": accelerator, "storing_device": accelerator}
    batch = Collector(float64_pendulum("cpu"), policy, frames_per_batch=4, **devices).next()
    assert torch.equal(batch["action"].cpu(), batch["observation"].cpu()[:, :1].float())


def run_with_and_without_float64():
    run_envs_on("sim")
    simulated_device.install(float64=False)
    with pytest.warns(UserWarning, match="has no float64"):
        run_envs_on("sim")


def test_envs_and_transforms_run_on_a_device_with_or_without_float64():
    simulated_device.run(run_with_and_without_float64)


@pytest.mark.cuda
def test_envs_and_transforms_run_on_cuda():
    run_envs_on("cuda")
