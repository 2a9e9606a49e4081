"""The policy that is trained, the one that is evaluated, the one that is loaded and the one that is exported."""

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rollick
from rollick.envs import ExplorationType, set_exploration_type
from rollick.modules import set_recurrent_mode
from rollick.training import Callback, evaluate, export
from rollick.training.algorithms import ALGORITHMS
from rollick.training.envs.making import make_batch
from rollick.training.loops.acting import EnvWrapper, observation_keys, private
from rollick.training.runs.config import changed_settings
from tests.training import toy_tasks as toys
from tests.training.short_runs import OFFLINE, short, usual_env


class Diary(gymnasium.Wrapper):
    """Keeps each observation that was acted on, with the action."""

    steps = []

    def reset(self, **options):
        self.seen, info = self.env.reset(**options)
        return self.seen, info

    def step(self, action):
        before, (self.seen, *rest) = self.seen, self.env.step(action)
        Diary.steps.append((before, action))
        return self.seen, *rest


class Replay(gymnasium.Wrapper):
    """Shows the observations of the diary."""

    def reset(self, **options):
        self.remaining = iter([seen for seen, _ in Diary.steps] * 2)
        return next(self.remaining), {}

    def step(self, action):
        return next(self.remaining), 0.0, False, False, {}


class KeepsLoop(Callback):
    def on_end(self, status):
        self.loop = status._control.loop


def trained_actions(loop, steps):
    """Run the actor that the loss holds, as an update does: on stored steps, and on whole sequences."""
    agent, loss = loop.agent, loop.learner.loss
    settings = changed_settings(agent.settings, {"wrappers": [Replay]})
    stored = EnvWrapper(agent)(make_batch(settings, 1)).rollout(steps)
    inputs = agent._network_inputs([stored[key] for key in observation_keys(agent)])
    inputs |= {"is_init": stored[private("is_init")]} if agent.state_size else {}
    actor = loss.actor_network if hasattr(loss, "actor_network") else loss.value_network
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC), set_recurrent_mode(True):
        return agent.actions(actor(TensorDict(inputs, [1, steps]))["action"])[0][0]


def exported_actions(run, file, observations):
    signature = export(run, file)
    program = torch.export.load(file).module()
    memory = [torch.zeros(1, int(signature.split(", ")[-1].strip("])")))] if "memory" in signature else []
    for seen in observations:
        parts = [seen["body"]["joints"], seen["room"], seen["video"]] if isinstance(seen, dict) else [seen]
        outputs = program(*[torch.as_tensor(part)[None] for part in parts], *memory)
        action, *memory = outputs if memory else [outputs]
        yield action[0]


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        *[(algorithm, usual_env(algorithm), {}) for algorithm in ALGORITHMS],
        ("ppo", "Pendulum-v1", {"recurrent_size": 4}),
        ("ppo", toys.Everything, {"recurrent_size": 4, "frame_stack": 2, "grayscale": False}),
        ("dqn", toys.Everything, {}),
        ("dqn", "CartPole-v1", {"dueling": True, "distributional": True, "max_return": 100}),
        ("sac", "CartPole-v1", {}),
    ],
)
def test_all_choose_the_same_actions(algorithm, env, settings, tmp_path, dataset):
    keeper = KeepsLoop()
    frames = {} if algorithm in OFFLINE else {"total_frames": 128}
    run = short(
        algorithm, tmp_path / "run", env, callbacks=[keeper], learning_rate=0.01, **frames, **settings
    )
    Diary.steps = []
    steps = min(evaluate(run, episodes=1, wrappers=[Diary]).lengths[0], 20)
    observations, evaluated = zip(*Diary.steps[:steps], strict=True)
    np.testing.assert_allclose(trained_actions(keeper.loop, steps), evaluated, atol=1e-5)
    np.testing.assert_allclose(list(map(rollick.load(run), observations)), evaluated, atol=1e-5)
    np.testing.assert_allclose(
        list(exported_actions(run, tmp_path / "policy.pt2", observations)), evaluated, atol=1e-5
    )
