"""Envs that a job's process can import quickly, and settings under which a run takes a moment."""

import math
import os
import signal
import time
import warnings
from unittest import mock

import gymnasium
import numpy as np

from rollick.training import Callback
from rollick.training.experiments import scheduler
from rollick.training.experiments.jobs import carry_out

TINY = {"total_frames": 64, "num_envs": 2, "steps_per_batch": 16, "epochs": 1, "hidden_sizes": [4]}
TINY |= {"eval_episodes": 2, "log_every": 32, "capture": False}
ENV = f"py:{__name__}:Guess"


class Guess(gymnasium.Env):
    """Ten steps, each of which pays 0.1 for naming the observation's sign."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.signs = list(self.np_random.uniform(-1, 1, (11, 1)).astype(np.float32))
        return self.signs[-1], {}

    def step(self, action):
        reward = 0.1 * float(action == (self.signs.pop()[0] > 0))
        return self.signs[-1], reward, len(self.signs) == 1, False, {}


class Here:
    """Does each job in this process, which is quicker than starting one. The job at ``turn`` in line ends next.

    The one after those ``allowed`` stops at the frame ``stops_at``, and the caller exits.
    """

    slots, turn, allowed, stops_at = 1, 0, math.inf, 96

    def __init__(self):
        self.waiting, self.done = [], 0

    def start(self, job):
        self.waiting.append(job)

    def news(self, stop):
        job, self.done = self.waiting.pop(self.turn), self.done + 1
        told = []

        def tell(news):
            told.append(news)
            return self.done > self.allowed and news[0] == self.stops_at

        outcome = carry_out(job.pickled(), job.path, tell)
        if self.done > self.allowed:
            raise SystemExit
        return [(job.name, news) for news in [*told, outcome]]

    def close(self):
        pass


def in_this_process():
    """Return a context manager, which is also a decorator, under which `Here` does the jobs."""
    return mock.patch.object(scheduler, "LocalRunner", Here)


class Trouble(Callback):
    """Seed 1 raises, and seed 2 dies. All give the same warning."""

    def on_start(self, status):
        warnings.warn("Every seed says this.", stacklevel=1)
        if status.path.name == "seed1":
            raise KeyError("wheel")
        if status.path.name == "seed2":
            os.kill(os.getpid(), signal.SIGKILL)


class DieOnce(Callback):
    """In one run, kills its own process, unless the file ``mark`` says that it has."""

    def __init__(self, run, mark):
        self.run, self.mark = run, mark

    def on_start(self, status):
        if status.path.name == self.run and not self.mark.exists():
            self.mark.write_text(str(status.path))
            os.kill(os.getpid(), signal.SIGKILL)


class SignalParent(Callback):
    """In one run, sends a signal to the process ``parent`` after the first batch, and then waits."""

    def __init__(self, parent, run, number, seconds):
        self.parent, self.run, self.number, self.seconds = parent, run, number, seconds

    def on_batch(self, status):
        if status.path.name == self.run and status.frames == 32:
            os.kill(self.parent, self.number)
            time.sleep(self.seconds)
