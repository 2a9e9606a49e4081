import json
import re

import pytest
import torch

from rollick.data import Binary, Bounded, Categorical, MultiCategorical, OneHot, Unbounded
from rollick.training.agent.specs import EnvSpecs
from rollick.training.envs.making import make_batch
from rollick.training.runs.config import make_settings
from tests.training.short_runs import short
from tests.training.users_envs import PREFIX


def make_env(name, num_envs, processes=0):
    return make_batch(make_settings("ppo", name), num_envs, processes)


@pytest.mark.parametrize(
    "name",
    [
        "native/Acrobot",
        "dm_control/cartpole-balance",
        "envpool/CartPole-v1",
        "ALE/Pong-v5",
        "MiniGrid-Empty-5x5-v0",
        "gymnasium.envs:CartPole-v1",
        PREFIX + "corridors",
    ],
)
def test_every_form_of_name_trains(name, tmp_path):
    run = short("ppo", tmp_path, name, total_frames=32, eval_episodes=1, eval_max_steps=5)
    assert (run.summary["frames"], run.summary["eval_episodes"]) == (32, 1)


def test_a_users_batch_keeps_its_size(tmp_path):
    with pytest.raises(ValueError, match="Add --num-envs 3"):
        make_env(PREFIX + "three_corridors", 2)
    assert (
        short("ppo", tmp_path, PREFIX + "three_corridors", num_envs=3, total_frames=48).summary["frames"]
        == 48
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("CartPol-v1", "Did you mean 'CartPole-v1'?"),
        ("cartpole", "Did you mean 'CartPole-v1'?"),
        ("Pendulum-v0", "Did you mean 'Pendulum-v1'?"),
        ("ALE/Pnog-v5", "Did you mean 'ALE/Pong-v5'?"),
        ("native/cartpole-v1", "Did you mean 'native/CartPole'?"),
        ("nativ/CartPole", "Did you mean 'native/CartPole'?"),
        ("dm_control/cheetah_run", "Did you mean 'dm_control/cheetah-run'?"),
        ("envpool/Pong-v4", "Did you mean 'envpool/Pong-v5'?"),
        ("???", "'rollick list'"),
        (PREFIX.removeprefix("py:") + "Corridor", f"Did you mean '{PREFIX}Corridor'?"),
        ("py:maze", "should read py:module:name"),
        ("py:maze.py:make", "should read py:module:name"),
        ("py:no_such_module:make", "neither installed nor in the working directory"),
        (PREFIX + "Coridor", "Did you mean 'Corridor'?"),
        (PREFIX + "not_an_env", "must return a rollick, Gymnasium, PettingZoo or VMAS env"),
    ],
)
def test_a_wrong_name_gets_the_way_to_mend_it(name, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        make_env(name, 1)


def test_an_env_that_batches_itself_refuses_processes():
    with pytest.raises(ValueError, match="--processes cannot split it"):
        make_env("native/CartPole", 2, processes=2)


@pytest.mark.parametrize(
    "spec",
    [
        Bounded(torch.tensor([[-torch.inf, 0.1]] * 2), torch.tensor([[1, torch.inf]] * 2)),
        Bounded(0, 255, (4, 4, 3), dtype=torch.uint8),
        Bounded(-0.1, 0.3, (), dtype=torch.float64),
        Unbounded((2, 3), dtype=torch.float64),
        Categorical(3),
        MultiCategorical([2, 3]),
        OneHot(4),
        Binary(3),
    ],
)
def test_specs_survive_as_strict_json(spec):
    specs = EnvSpecs({("a", "b"): spec}, {"action": spec})
    assert EnvSpecs.from_description(json.loads(json.dumps(specs.description(), allow_nan=False))) == specs
