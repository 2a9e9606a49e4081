"""Small PettingZoo games."""

import numpy as np
from gymnasium import spaces

from tests.unavailable_libraries import import_base_class

ParallelEnv = import_base_class("pettingzoo", "ParallelEnv")


class Game(ParallelEnv):
    """Each agent is shown a number of its own between -1 and 1, and says whether it is positive."""

    possible_agents = ["a", "b"]
    metadata = {"render_fps": 10}
    length = 2

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "random"):
            self.random = np.random.default_rng(seed)
        self.agents, self.steps = list(self.possible_agents), 0
        return self.observe(), {agent: self.info(agent) for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        rewards = {agent: self.reward(agent, actions) for agent in self.agents}
        self.steps += 1
        ended = {agent: self.steps == self.length or self.leaves(agent, actions) for agent in self.agents}
        seen, infos = self.observe(), {agent: self.info(agent) for agent in self.agents}
        self.agents = [agent for agent in self.agents if not ended[agent]]
        return seen, rewards, ended, dict.fromkeys(ended, False), infos

    def observe(self):
        self.cues = {agent: self.random.uniform(-1, 1) for agent in self.agents}
        return {agent: self.shown(agent) for agent in self.agents}

    def shown(self, agent):
        return np.full(self.observation_space(agent).shape, self.cues[agent], np.float32)

    def reward(self, agent, actions):
        return float(actions[agent] == (self.cues[agent] > 0))

    def leaves(self, agent, actions):
        return False

    def info(self, agent):
        return {"place": self.possible_agents.index(agent)}

    def render(self):
        return np.full((16, 16, 3), 100 * self.steps, np.uint8)


class Noisy(Game):
    """The reward also holds a large multiple of a neighbour's number, which only a central critic can take off."""

    possible_agents = ["a", "b", "c", "d"]
    length = 1

    def reward(self, agent, actions):
        other = self.agents[self.agents.index(agent) - 1]
        return super().reward(agent, actions) + 100 * self.cues[other]

    def info(self, agent):
        return {"is_success": getattr(self, "were_right", {}).get(agent, False)}

    def step(self, actions):
        self.were_right = {agent: Game.reward(self, agent, actions) for agent in actions}
        return super().step(actions)


class Doorway(Game):
    """Two agents see the same, and are paid only if one goes and the other waits."""

    def shown(self, agent):
        return np.zeros(1, np.float32)

    def reward(self, agent, actions):
        return float(actions["a"] != actions["b"])


class Leavers(Game):
    """Leaving pays 2 at once. Staying pays b 1 on each of five steps, and a nothing."""

    length = 5

    def reward(self, agent, actions):
        return 2.0 if actions[agent] else float(agent == "b")

    def leaves(self, agent, actions):
        return bool(actions[agent])


class Unlike(Game):
    """The agents differ in what they see and can do. The highest action pays."""

    possible_agents = [0, 1]

    def observation_space(self, agent):
        return spaces.Box(-1 - agent, 1, (2 + agent,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(2 + 2 * agent)

    def reward(self, agent, actions):
        return float(actions[agent] == 1 + 2 * agent)


class Forces(Unlike):
    def action_space(self, agent):
        return spaces.Box(0, 1, (2 - agent,), np.float32)

    def reward(self, agent, actions):
        return float(actions[agent][0])


class Masked(Game):
    """One of three actions is forbidden on each step, and the higher of the others pays."""

    def observation_space(self, agent):
        return spaces.Dict(observation=super().observation_space(agent), action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def mask(self, agent):
        return (np.arange(3) != int(1.5 * (self.cues[agent] + 1))).astype(np.int8)

    def shown(self, agent):
        return {"observation": np.zeros(1, np.float32), "action_mask": self.mask(agent)}

    def reward(self, agent, actions):
        assert self.mask(agent)[actions[agent]], "a forbidden action"
        return float(actions[agent] == np.flatnonzero(self.mask(agent))[-1])


class Screens(Game):
    def observation_space(self, agent):
        return spaces.Box(0, 255, (40, 36, 3), np.uint8)

    def shown(self, agent):
        return self.random.integers(0, 256, (40, 36, 3), np.uint8)


class Misfits(Game):
    def action_space(self, agent):
        return spaces.Discrete(2) if agent == "a" else spaces.Box(0, 1, (1,))


class Relay(Game):
    """a leaves after two steps, with success, and comes back for the last three if it ``returns``. Each step pays 1."""

    length = 6

    def __init__(self, returns=False, starts=True):
        self.returns, self.starts = returns, starts

    def reset(self, seed=None, options=None):
        seen, infos = super().reset(seed)
        if self.starts:
            return seen, infos
        self.agents = ["b"]
        return {"b": seen["b"]}, {"b": infos["b"]}

    def step(self, actions):
        seen, rewards, ended, cut, infos = super().step(actions)
        if self.returns and self.steps == 3:
            self.agents = ["a", "b"]
            seen, rewards["a"], ended["a"], cut["a"] = self.observe(), 0.0, False, False
            infos["a"] = self.info("a")
        return seen, rewards, ended, cut, infos

    def reward(self, agent, actions):
        return 1.0

    def leaves(self, agent, actions):
        return agent == "a" and self.steps == 2

    def info(self, agent):
        return {"is_success": agent == "a" and self.steps == 2}
