"""Random Gymnasium spaces for property tests, and an env that remembers all that passed through it."""

import copy

import gymnasium
import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

REFUSED_NAMES = ["action", "reward", "done", "terminated", "truncated", "next", "placeholder", "collector"]
"""What an adapter refuses to call an observation at the root. It refuses ``"_reset"`` at any depth."""

NAMES = [
    *("a", "b", "observation", "pixels", "state", "two words", "a.b", "0", "λ"),
    # Keys that policies, transforms, buffers and losses write.
    *("loc", "scale", "logits", "action_log_prob", "action_value", "chosen_action_value", "state_value"),
    *("advantage", "value_target", "td_error", "index", "priority_weight", "gamma", "mask", "memory"),
    *("step_count", "episode_reward", "is_init", "recurrent_state", "features", "observation_0"),
]

FLOATS = [np.float16, np.float32, np.float64]
INTEGERS = [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
SHAPES = [(), (1,), (3,), (2, 3), (2, 1, 2), (2, 2, 3)]


@st.composite
def boxes(draw, dtypes=(*FLOATS, *INTEGERS, bool)):
    """Boxes of any dtype and shape, near or far from 0, narrow or wide, and bounded on any side."""
    dtype, shape = np.dtype(draw(st.sampled_from(dtypes))), draw(st.sampled_from(SHAPES))
    if dtype.kind == "b":
        return spaces.Box(0, 1, shape, dtype)
    if dtype.kind == "f":
        reach = {2: 1e2, 4: 1e6, 8: 1e12}[dtype.itemsize]
        low = draw(st.sampled_from([0.0, -1.0, 0.1, reach, -reach]))
        high = low + max(abs(low), 1) * draw(st.sampled_from([0.01, 2.0, 100.0]))
        low, high = draw(
            st.sampled_from([(low, high)] * 3 + [(low, np.inf), (-np.inf, high), (-np.inf, np.inf)])
        )
    else:
        limits = np.iinfo(dtype)
        lowest, highest = max(limits.min, -(2**62)), min(limits.max, 2**62)
        low = draw(st.sampled_from([0, 1, lowest, highest - 5]))
        high = min(highest, low + draw(st.sampled_from([1, 5, 255, 2**40])))
    return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, dtype)


@st.composite
def choices(draw):
    """Discrete, MultiDiscrete and MultiBinary spaces, which may start anywhere."""
    start = draw(st.sampled_from([0, 1, -3, 10**9]))
    counts = np.array(draw(st.sampled_from([[2], [2, 2], [3, 1, 4], [[2, 3], [4, 5]]])))
    made = [
        spaces.Discrete(draw(st.sampled_from([1, 2, 5, 70])), start=start),
        spaces.MultiDiscrete(counts, start=start + np.arange(counts.size).reshape(counts.shape)),
        spaces.MultiBinary(draw(st.sampled_from([1, 3, (2, 2)]))),
    ]
    return draw(st.sampled_from(made))


def nested(leaves=None, names=NAMES):
    """``leaves``, by default of any kind, alone or within Dicts and Tuples."""

    def groups(parts):
        entries = st.dictionaries(st.sampled_from(names), parts, min_size=1, max_size=3)
        return st.one_of(
            entries.map(lambda named: spaces.Dict(list(named.items()))),
            st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple),
            parts.map(lambda part: spaces.Tuple([part, copy.deepcopy(part)])),
        )

    return st.recursive(st.one_of(boxes(), choices()) if leaves is None else leaves, groups, max_leaves=4)


def numbers_of(space, value):
    """Return a value of ``space`` as one list of Python numbers, in the space's order, with choices from 0."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return [number for name, part in parts for number in numbers_of(part, value[name])]
    return np.ravel(value - space.start if hasattr(space, "start") else value).tolist()


class Recorder(gymnasium.Env):
    """Shows random observations, and raises on an action outside its space.

    ``steps`` has each step's observation, action and next observation. Episodes take 3 steps, 4, 5, 3 and so on.
    """

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = copy.deepcopy(observation_space), action_space
        self.steps, self.episodes = [], 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
            self.episodes = 0
        self.episodes += 1
        self.left, self.shown = 3 + self.episodes % 3, self.observation_space.sample()
        return copy.deepcopy(self.shown), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        before, self.shown, self.left = self.shown, self.observation_space.sample(), self.left - 1
        self.steps.append((before, action, self.shown))
        return copy.deepcopy(self.shown), float(self.np_random.normal()), self.left == 0, False, {}
