"""Small envs whose every value can be worked out by hand. None resets to zero."""

import numpy as np
import torch
from tensordict import TensorDict

from rollick._core.arrays import FALSE, TRUE
from rollick.data import Bounded, Categorical, Composite, NonTensor, Unbounded
from rollick.envs import EnvBase


def flag(*batch):
    return Categorical(2, shape=(*batch, 1), dtype=torch.bool)


class Counter(EnvBase):
    """Counts from 1, and ends after ``length`` steps by returning only the flag named ``ends_with``."""

    def __init__(self, length=3, ends_with="terminated", **kwargs):
        super().__init__(**kwargs)
        self.length, self.ends_with, self.count, self.resets = length, ends_with, 0, 0
        self.observation_spec = Composite(observation=Unbounded(1))
        self.action_spec = Bounded(-1, 1, (1,))
        self.done_spec = Composite(done=flag(), terminated=flag(), truncated=flag())

    def _reset(self, tensordict):
        self.count = 1
        self.resets += 1
        return TensorDict(observation=torch.ones(1))

    def _step(self, tensordict):
        self.count += 1
        ended = torch.tensor([self.count > self.length])
        return TensorDict(
            {"observation": torch.tensor([float(self.count)]), "reward": torch.ones(1), self.ends_with: ended}
        )

    def _set_seed(self, seed):
        pass


class NumpyCounter(Counter):
    """`Counter` as a simulator's adapter is written, so that the layers above it run on NumPy."""

    _uses_numpy = _actions_only = True
    _reset, _step = EnvBase._reset, EnvBase._step

    def _reset_frame(self, request):
        self.count = 1
        self.resets += 1
        return {"observation": np.ones(1, np.float32), "done": FALSE, "terminated": FALSE, "truncated": FALSE}

    def _step_frame(self, frame):
        self.count += 1
        ended = TRUE if self.count > self.length else FALSE
        flags = {"terminated": FALSE, "truncated": FALSE, "done": ended}
        flags["truncated" if self.ends_with == "truncated" else "terminated"] = ended
        return {"observation": np.array([self.count], np.float32), "reward": np.ones(1, np.float32), **flags}


class SelfResetting(Counter):
    """`Counter` that shows the next episode's first observation on a done step."""

    def _step(self, tensordict):
        result = super()._step(tensordict)
        if self.count > self.length:
            self.count = 1
            result["observation"] = torch.ones(1)
        return result


class BatchedCounter(EnvBase):
    """One `Counter` for each of ``lengths``, in one tensor that it changes in place."""

    def __init__(self, lengths=(3, 5), resets_itself=False):
        super().__init__(batch_size=(len(lengths),))
        self.lengths, self.resets_itself = torch.tensor(lengths).unsqueeze(-1), resets_itself
        self.count = torch.zeros(len(lengths), 1)
        self.resets = torch.zeros(len(lengths), 1)
        self.observation_spec_unbatched = Composite(observation=Unbounded(1))
        self.action_spec_unbatched = Bounded(-1, 1, (1,))

    def _reset(self, tensordict):
        mask = None if tensordict is None else tensordict.get("_reset")
        mask = torch.ones_like(self.count, dtype=torch.bool) if mask is None else mask
        self.count[mask] = 1
        self.resets += mask
        return TensorDict(observation=torch.ones_like(self.count), batch_size=self.batch_size)

    def _step(self, tensordict):
        self.count += 1
        ended = self.count > self.lengths
        if self.resets_itself:
            self.count[ended] = 1
        values = {"observation": self.count, "reward": torch.ones_like(self.count), "terminated": ended}
        return TensorDict(values, self.batch_size)

    def _set_seed(self, seed):
        pass


class Agents(EnvBase):
    """Counters with a done flag each. With ``root_done`` they all start again once the last has ended."""

    def __init__(self, lengths=(2, 3), root_done=False, resets_itself=False):
        super().__init__()
        n = len(lengths)
        self.lengths, self.root_done = torch.tensor(lengths).unsqueeze(-1), root_done
        self.count, self.resets_itself = torch.zeros(n, 1), resets_itself
        self.observation_spec = Composite(agents=Composite(observation=Unbounded((n, 1)), shape=(n,)))
        self.action_spec = Composite(agents=Composite(action=Categorical(3, (n,)), shape=(n,)))
        self.reward_spec = Composite(agents=Composite(reward=Unbounded((n, 1)), shape=(n,)))
        self.done_spec = Composite(agents=Composite(done=flag(n), shape=(n,)))
        if root_done:
            self.full_done_spec["done"] = flag()

    def _reset(self, tensordict):
        mask = None if tensordict is None else tensordict.get(("agents", "_reset"))
        self.count = torch.ones_like(self.count) if mask is None else torch.where(mask, 1.0, self.count)
        return TensorDict(agents=TensorDict(observation=self.count, batch_size=len(self.count)))

    def _step(self, tensordict):
        self.count = self.count + 1
        ended = self.count > self.lengths
        if self.resets_itself:
            self.count = torch.where(ended, 1.0, self.count)
        values = {"observation": self.count, "reward": torch.ones_like(self.count), "done": ended}
        result = TensorDict(agents=TensorDict(values, len(self.count)))
        return result.set("done", ended.all(0)) if self.root_done else result

    def _set_seed(self, seed):
        pass


class Slider(EnvBase):
    """Stateless and differentiable, for any batch size: the action moves the position."""

    batch_locked = False

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.observation_spec = Composite(position=Unbounded(1))
        self.state_spec = self.observation_spec.clone()
        self.action_spec = Unbounded(1)

    def _reset(self, tensordict):
        batch = () if tensordict is None else tensordict.batch_size
        return TensorDict(position=torch.ones(*batch, 1, device=self.device), batch_size=batch)

    def _step(self, tensordict):
        position = tensordict["position"] + tensordict["action"]
        return TensorDict(position=position, reward=-position.square(), batch_size=tensordict.batch_size)

    def _set_seed(self, seed):
        pass


class Diary(Counter):
    """`Counter` with a Python list as an observation, which it changes in place."""

    def __init__(self, length=3):
        super().__init__(length)
        self.observation_spec["notes"] = NonTensor(example_data=[1])
        self.notes = []

    def _reset(self, tensordict):
        self.notes[:] = [1]
        return super()._reset(tensordict).set_non_tensor("notes", self.notes)

    def _step(self, tensordict):
        result = super()._step(tensordict)
        self.notes.append(self.count)
        return result.set_non_tensor("notes", self.notes)


class Wanderer(EnvBase):
    """A random walk with its own generator, whose episodes differ in length."""

    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(observation=Unbounded(2))
        self.action_spec = Bounded(-1, 1, (2,))
        self.generator, self.position = torch.Generator(), None

    def _reset(self, tensordict):
        self.position = 1 + torch.rand(2, generator=self.generator)
        return TensorDict(observation=self.position)

    def _step(self, tensordict):
        self.position = self.position + tensordict["action"] + torch.randn(2, generator=self.generator)
        ended = torch.rand(1, generator=self.generator) < 0.25
        return TensorDict(observation=self.position, reward=self.position[:1], terminated=ended)

    def _set_seed(self, seed):
        self.generator.manual_seed(seed)
