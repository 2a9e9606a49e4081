"""A PettingZoo game whose every value can be worked out by hand."""

import numpy as np
from gymnasium import spaces

from tests.unavailable_libraries import import_base_class

ParallelEnv = import_base_class("pettingzoo", "ParallelEnv")


class Relay(ParallelEnv):
    """Each agent plays for a span of steps. It sees a random start plus the time, and its action is its reward.

    ``spans`` gives each agent's first and last time, and how it ends. With ``masks``, the action equal to the
    time modulo 3 is illegal, and the mask is in the "observation" or in the "info".
    """

    metadata = {"name": "relay"}

    def __init__(self, spans=None, masks=None, with_info=False):
        self.spans = spans or {
            "runner_0": (0, 2, "terminated"),
            "runner_1": (0, 4, "truncated"),
            "judge": (0, 3, "terminated"),
        }
        self.possible_agents = list(self.spans)
        self.masks, self.with_info = masks, with_info
        self.random = np.random.default_rng()
        self.seen = {agent: np.zeros(2, np.float32) for agent in self.spans}  # reused, as simulators do

    def observation_space(self, agent):
        box = spaces.Box(0, 100, (2,), np.float32)
        if self.masks == "observation":
            return spaces.Dict(observation=box, action_mask=spaces.Box(0, 1, (3,), np.int8))
        return box

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.time, self.start = 0, self.random.uniform(1, 9)
        self.agents = [agent for agent, span in self.spans.items() if span[0] == 0]
        return self.observe(self.agents)

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        assert not self.masks or all(action != self.time % 3 for action in actions.values())
        self.time += 1
        present = self.agents + [agent for agent, span in self.spans.items() if span[0] == self.time]
        ending = {
            agent: self.spans[agent][2] if self.spans[agent][1] == self.time else "" for agent in present
        }
        self.agents[:] = [agent for agent in present if not ending[agent]]
        observations, infos = self.observe(present)
        rewards = {agent: int(actions.get(agent, 0)) for agent in present}
        flags = [{agent: ending[agent] == how for agent in present} for how in ("terminated", "truncated")]
        return observations, rewards, *flags, infos

    def observe(self, agents):
        mask = (np.arange(3) != self.time % 3).astype(np.int8)
        observations, infos = {}, {}
        for agent in agents:
            self.seen[agent][:] = self.start + self.time, self.possible_agents.index(agent) + 1
            observations[agent] = self.seen[agent]
            infos[agent] = {"time": self.time} if self.with_info else {}
            if self.masks == "observation":
                observations[agent] = {"observation": self.seen[agent], "action_mask": mask}
            elif self.masks == "info":
                infos[agent]["action_mask"] = mask
        return observations, infos
