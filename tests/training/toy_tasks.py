"""Tasks that a sound algorithm learns in a second or two, and a faulty one does not."""

import gymnasium
import numpy as np
from gymnasium import spaces


def name_of(task):
    return f"py:{__name__}:{task.__name__}"


class Toy(gymnasium.Env):
    """Shows a number between -1 and 1, and ends after ``length`` steps."""

    observation_space = spaces.Box(-1, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=4):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        reward = self.reward(action)
        self.steps += 1
        return self.observe(), reward, self.steps == self.length, False, {}

    def observe(self):
        self.cue = self.np_random.uniform(-1, 1)
        return np.array([self.cue], np.float32)


class Sign(Toy):
    """Say whether the number is positive. Chance earns 2, and the best policy 4."""

    def reward(self, action):
        return float(action == (self.cue > 0))


class Aim(Toy):
    """Answer the number plus 4, in a range that is not centred on 0. A constant earns 2, and the best policy 4."""

    action_space = spaces.Box(2, 6, (1,), np.float32)

    def reward(self, action):
        assert self.action_space.contains(action)
        return 1 - abs(float(action[0]) - 4 - self.cue)


class Patience(Toy):
    """Quitting pays 2 and terminates. Staying pays 1 and hits the time limit, so only a bootstrap favours it."""

    def step(self, action):
        quits = bool(self.np_random.random() < np.sum(action))
        return self.observe(), 1.0 + quits, quits, not quits, {}


class ContinuousPatience(Patience):
    action_space = spaces.Box(0, 1, (1,), np.float32)


class Recall(Toy):
    """The sign is shown on the first step alone, and asked for on the last. Chance earns 0.5."""

    def observe(self):
        if self.steps == 0:
            self.cue = self.np_random.choice([-1.0, 1.0])
        return np.array([self.cue * (self.steps == 0)], np.float32)

    def reward(self, action):
        return float(self.steps == self.length - 1 and action == (self.cue > 0))


class Masked(Toy):
    """The higher action pays more, and one of the three is forbidden on each step."""

    observation_space = spaces.Dict({"action_mask": spaces.MultiBinary(3)})
    action_space = spaces.Discrete(3)

    def observe(self):
        self.mask = (np.arange(3) != self.np_random.integers(3)).astype(np.int8)
        return {"action_mask": self.mask}

    def reward(self, action):
        assert self.mask[action], "a forbidden action"
        return float(action == np.flatnonzero(self.mask)[-1])


class Everything(Toy):
    """Every kind of observation at once, and an action of two parts."""

    observation_space = spaces.Dict(
        {
            "video": spaces.Box(0, 255, (50, 40, 3), np.uint8),
            "room": spaces.Discrete(3),
            "body": spaces.Dict({"joints": spaces.Box(5, 9, (2, 2), np.float64)}),
        }
    )
    action_space = spaces.MultiDiscrete([2, 3])

    def observe(self):
        video = self.np_random.integers(0, 256, (50, 40, 3), np.uint8)
        joints = self.np_random.uniform(5, 9, (2, 2))
        return {"video": video, "room": self.np_random.integers(3), "body": {"joints": joints}}

    def reward(self, action):
        assert self.action_space.contains(action)
        return float(action.sum())


class Mixed(Toy):
    """Say the number's sign twice, in two ways, and answer the number itself. The best policy earns 12."""

    action_space = spaces.Dict(
        {
            "aim": spaces.Box(-1, 1, (1,), np.float32),
            "signs": spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(1)]),
        }
    )

    def reward(self, action):
        assert self.action_space.contains(action)
        sign, (is_positive,) = action["signs"]
        return (
            float(sign == np.sign(self.cue))
            + float(is_positive == (self.cue > 0))
            + 1
            - abs(action["aim"][0] - self.cue)
        )


class Gamble(Toy):
    """One step: a sure 5, or 100 with a chance of 30%."""

    def step(self, action):
        return self.observe(), 100.0 * (self.np_random.random() < 0.3) if action else 5.0, True, False, {}


class Tip(Toy):
    """One step, which pays 5 or 6."""

    def step(self, action):
        return self.observe(), 5.0 + action, True, False, {}


class Unlimited(Aim):
    action_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)


class Overflowing(Sign):
    """Its rewards are finite, but their squares are not."""

    def reward(self, action):
        return 1e30


class Toll(Toy):
    """One step, which costs 1 with the action 0, and 10 with the other."""

    def step(self, action):
        return self.observe(), -1.0 - 9 * action, True, False, {}


def record_random_play(task, episodes, teacher=None):
    """Save episodes of random actions, or of a ``teacher``'s, as a Minari dataset, and return its id."""
    import minari
    from minari.data_collector import EpisodeBuffer

    env, buffers = task(), []
    env.action_space.seed(0)
    for episode in range(episodes):
        observations, steps = [env.reset(seed=episode)[0]], []
        while not steps or not any(steps[-1][2:]):
            action = env.action_space.sample() if teacher is None else teacher(observations[-1])
            observation, *outcome, _ = env.step(action)
            observations.append(observation)
            steps.append((action, *outcome))
        names = ("actions", "rewards", "terminations", "truncations")
        columns = dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True))
        buffers.append(EpisodeBuffer(observations=np.array(observations), **columns))
    name = f"{task.__name__.lower()}-v{int(teacher is not None)}"
    minari.create_dataset_from_buffers(
        name, buffers, observation_space=env.observation_space, action_space=env.action_space
    )
    return name
