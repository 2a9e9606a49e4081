"""An env that resets itself, as many GPU simulators do, so that its last observations are never seen."""

import torch
from tensordict import TensorDict

from rollick.data import Categorical, Composite, Unbounded
from rollick.envs import EnvBase


class Countdown(EnvBase):
    """Counts down from 3. In place of 0 it shows the next episode's 3."""

    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(observation=Unbounded((1,)))
        self.action_spec = Categorical(2)
        self.reward_spec = Unbounded((1,))

    def _reset(self, tensordict):
        self.left = torch.tensor([3.0])
        return TensorDict(observation=self.left)

    def _step(self, tensordict):
        done = self.left == 1
        self.left = torch.where(done, 3.0, self.left - 1)
        return TensorDict(observation=self.left, reward=torch.ones(1), done=done)

    def _set_seed(self, seed):
        pass


def main(total_frames=7):
    """Return each step's observation and the one that followed it, which is NaN where none was shown."""
    steps = Countdown(auto_reset=True).rollout(total_frames, break_when_any_done=False)
    return torch.cat([steps["observation"], steps["next", "observation"]], -1)


if __name__ == "__main__":
    print(main())
