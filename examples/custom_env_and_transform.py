"""An env and a transform of your own: a point to steer to the origin, seen with its distance from there."""

import torch
from tensordict import TensorDict

from rollick.data import Bounded, Composite, Unbounded
from rollick.envs import Compose, EnvBase, RewardSum, StepCounter, Transform, TransformedEnv, check_env_specs


class Point(EnvBase):
    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(position=Unbounded((2,)))
        self.action_spec = Bounded(-0.5, 0.5, (2,))
        self.reward_spec = Unbounded((1,))
        self.generator = torch.Generator()

    def _reset(self, tensordict):
        self.position = 4 * torch.rand(2, generator=self.generator) - 2
        return TensorDict(position=self.position)

    def _step(self, tensordict):
        self.position = self.position + tensordict["action"]
        distance = self.position.norm(dim=-1, keepdim=True)
        return TensorDict(
            position=self.position, reward=-distance, terminated=distance < 0.1, done=distance < 0.1
        )

    def _set_seed(self, seed):
        self.generator.manual_seed(seed)


class Distance(Transform):
    def __init__(self):
        super().__init__(in_keys=["position"], out_keys=["distance"])

    def _apply_transform(self, position):
        return position.norm(dim=-1, keepdim=True)

    def _reset(self, tensordict, tensordict_reset):  # rollick does this by itself, and TorchRL does not
        return self._call(tensordict_reset)

    def transform_observation_spec(self, observation_spec):
        observation_spec["distance"] = Unbounded((*observation_spec.shape, 1))
        return observation_spec


def go_home(tensordict):
    return tensordict.set("action", -tensordict["position"] / tensordict["distance"].mul(2).clamp_min(1))


def main(total_frames=200, seed=0):
    """Return the mean return of a policy that walks straight home."""
    env = TransformedEnv(Point(), Compose(Distance(), StepCounter(20), RewardSum()))
    check_env_specs(env)
    env.set_seed(seed)
    after = env.rollout(total_frames, go_home, break_when_any_done=False)["next"]
    return after["episode_reward"][after["done"]].mean().item()


if __name__ == "__main__":
    print(f"Mean return: {main():.2f}")
