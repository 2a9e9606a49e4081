"""Every storage with every sampler, against plain lists."""

import itertools
import tempfile

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run

from rollick.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RandomSampler,
    SamplerWithoutReplacement,
    SliceSampler,
    SliceSamplerWithoutReplacement,
    TensorDictReplayBuffer,
)
from tests.data.replay_buffers.steps import STORAGES, numbers_in, steps

ALPHA, BETA, EPS, SLICE, BATCH = 0.5, 0.7, 0.01, 3, 3
SAMPLERS = {
    "random": lambda size: RandomSampler(),
    "passes": lambda size: SamplerWithoutReplacement(),
    "prioritized": lambda size: PrioritizedSampler(size, ALPHA, BETA, EPS),
    "slices": lambda size: SliceSampler(slice_len=SLICE),
    "prioritized slices": lambda size: PrioritizedSliceSampler(size, ALPHA, BETA, EPS, slice_len=SLICE),
    "passes of slices": lambda size: SliceSamplerWithoutReplacement(slice_len=SLICE),
}


class Model(RuleBasedStateMachine):
    """``history[env]`` lists every (number, done) written, and the last ``room`` of them are stored."""

    def __init__(self, storage, sampler, envs):
        super().__init__()
        self.storage, self.sampler, self.envs = storage, sampler, envs
        self.numbers = itertools.count(1)
        self.folder = tempfile.TemporaryDirectory()
        self.handed_out = []
        self.forget()

    def forget(self):
        self.history = [[] for _ in range(self.envs or 1)]
        self.priorities, self.highest, self.unseen = {}, 1.0, []

    def teardown(self):
        self.folder.cleanup()

    def new_buffer(self):
        size = self.room * len(self.history)
        storage = self.storage(size, ndim=2) if self.envs else self.storage(size)
        return TensorDictReplayBuffer(storage=storage, sampler=SAMPLERS[self.sampler](size), batch_size=BATCH)

    def stored(self):
        """Return the number in each filled (slot, env)."""
        return {
            (step % self.room, env): number
            for env, history in enumerate(self.history)
            for step, (number, _) in enumerate(history)
        }

    def windows(self):
        kept = [history[-self.room :] for history in self.history]
        windows = [steps[start : start + SLICE] for steps in kept for start in range(len(steps) - SLICE + 1)]
        return {tuple(n for n, _ in window) for window in windows if not any(done for _, done in window[:-1])}

    def episode_of(self, window):
        env, history = next(row for row in enumerate(self.history) if window[0] in dict(row[1]))
        return env, sum(done for number, done in history if number < window[0])

    def places(self, index):
        return [(row[0], row[1] if self.envs else 0) for row in index.reshape(len(index), -1).tolist()]

    def checked(self, batch):
        stored, numbers = self.stored(), numbers_in(batch)
        assert numbers == [stored[place] for place in self.places(batch["index"])]
        self.handed_out = [*self.handed_out[-2:], (batch, numbers)]
        return numbers

    def can_sample(self):
        return bool(self.windows() if "slices" in self.sampler else self.history[0])

    @initialize(room=st.sampled_from([5, 1, 3, 11]))
    def build(self, room):
        torch.manual_seed(room)
        self.room = room
        self.buffer = self.new_buffer()

    @rule(
        length=st.sampled_from([4, 1, 2, 0, 7, 13]),
        ends=st.sets(st.integers(0, 14), max_size=4),
        add=st.booleans(),
    )
    def write(self, length, ends, add):
        size, start, envs = len(self.stored()), len(self.history[0]), range(len(self.history))
        rows = [[(next(self.numbers), env * length + step in ends) for step in range(length)] for env in envs]
        table = torch.tensor(rows, dtype=torch.int64).reshape(len(envs), length, 2)
        data = steps(*(table if self.envs else table[0]).unbind(-1))
        if add and length == 1:
            index = torch.as_tensor(self.buffer.add(data[..., 0])).reshape(len(envs), -1)
        else:
            index = self.buffer.extend(data)
        data.zero_()
        places = [((start + step) % self.room, env) for step in range(length) for env in envs]
        assert (self.places(index) if length else index.tolist()) == places
        self.priorities |= dict.fromkeys(places, self.highest)
        for history, row in zip(self.history, rows, strict=True):
            history += row
        if len(self.stored()) != size:
            self.unseen = []

    @precondition(lambda self: self.history[0])
    @rule()
    def refuse_a_bad_write(self):
        with pytest.raises((ValueError, TypeError)):
            self.buffer.extend(steps(1))

    @precondition(lambda self: "prioritized" in self.sampler and self.history[0])
    @rule(data=st.data(), bad=st.sampled_from([None, None, -1.0, float("nan"), float("inf")]))
    def prioritize(self, data, bad):
        updates = st.tuples(st.sampled_from(sorted(self.stored())), st.sampled_from([0.0, 0.3, 2.0, 16.0]))
        places, priorities = zip(*data.draw(st.lists(updates, min_size=1, max_size=4)), strict=True)
        index = torch.tensor(places) if self.envs else torch.tensor(places)[:, 0]
        if bad is not None:
            with pytest.raises(ValueError, match="finite and not negative"):
                self.buffer.update_priority(index, [*priorities[1:], bad])
            with pytest.raises(IndexError, match="out of range"):
                self.buffer.update_priority(index + self.room, priorities)
            return
        self.buffer.update_priority(index, priorities)
        self.priorities |= dict(zip(places, priorities, strict=True))
        self.highest = max(self.highest, *priorities)

    @rule()
    def sample(self):
        if not self.can_sample():
            with pytest.raises(RuntimeError, match="long enough" if self.history[0] else "empty"):
                self.buffer.sample()
        elif self.sampler == "passes":
            self.check_pass(self.buffer.sample())
        elif self.sampler == "passes of slices":
            list(self.buffer)  # the rest of a pass that has begun
            drawn = [tuple(self.checked(batch)) for batch in self.buffer]
            assert set(drawn) <= self.windows()
            assert sorted(map(self.episode_of, drawn)) == sorted(set(map(self.episode_of, self.windows())))
        elif self.sampler == "prioritized slices":
            batch, stored = self.buffer.sample(SLICE * 20), self.stored()
            drawn = torch.tensor(self.checked(batch)).view(-1, SLICE).tolist()
            masses = {stored[place]: (priority + EPS) ** ALPHA for place, priority in self.priorities.items()}
            least = min(masses[window[0]] for window in self.windows())
            assert set(map(tuple, drawn)) <= self.windows()
            weights = [(masses[window[0]] / least) ** -BETA for window in drawn for _ in window]
            assert batch["priority_weight"].tolist() == pytest.approx(weights)
        elif self.sampler == "slices":
            numbers = self.checked(self.buffer.sample(SLICE * 150))
            drawn = {tuple(numbers[start : start + SLICE]) for start in range(0, len(numbers), SLICE)}
            assert drawn <= self.windows()
            assert drawn == self.windows() or len(self.windows()) > 6
        else:
            batch = self.buffer.sample(20)
            self.checked(batch)
            if self.sampler == "prioritized":
                masses = {place: (priority + EPS) ** ALPHA for place, priority in self.priorities.items()}
                weights = [(masses[at] / min(masses.values())) ** -BETA for at in self.places(batch["index"])]
                assert batch["priority_weight"].tolist() == pytest.approx(weights)

    def check_pass(self, batch):
        self.checked(batch)
        self.unseen = self.unseen or list(self.stored())
        assert len(batch) == min(BATCH, len(self.unseen))
        for place in self.places(batch["index"]):
            self.unseen.remove(place)

    @rule(on_disk=st.booleans())
    def resume(self, on_disk):
        original, self.buffer = self.buffer, self.new_buffer()
        if on_disk:
            original.dumps(self.folder.name)
            self.buffer.loads(self.folder.name)
        else:
            self.buffer.load_state_dict(original.state_dict())
        for _ in range(2 * self.can_sample()):
            batch = self.buffer.sample()
            assert (batch == original.sample()).all()
            if self.sampler == "passes":
                self.check_pass(batch)

    @precondition(lambda self: len(self.history[0]) > 2 * self.room)
    @rule()
    def empty(self):
        self.buffer.empty()
        self.forget()

    @invariant()
    def holds_the_newest_steps(self):
        stored = self.stored()
        assert len(self.buffer) == len(stored)
        if stored:
            assert len(set(self.checked(self.buffer[:].reshape(-1)))) == len(stored)
        assert all(numbers_in(batch) == numbers for batch, numbers in self.handed_out)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(
    ("storage", "envs"),
    [*((storage, None) for storage in STORAGES), (LazyTensorStorage, 3), (LazyMemmapStorage, 2)],
)
def test_a_buffer_behaves_like_its_model(storage, sampler, envs):
    run(lambda: Model(storage, sampler, envs), settings=settings(max_examples=8, stateful_step_count=20))
