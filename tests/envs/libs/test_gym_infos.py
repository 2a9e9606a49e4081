"""Info readers, and the names that choose or list a simulator's envs."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.envs.toy_text import TaxiEnv
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rollick import envs
from rollick.collectors import Collector
from rollick.data import Unbounded
from rollick.envs import GymWrapper, SpecError, check_env_specs, default_info_dict_reader


class Talker(gymnasium.Env):
    """Counts from 1, and tells ten times its count."""

    observation_space, action_space = gymnasium.spaces.Box(0, 99, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, length=2):
        self.length = length

    def told(self):
        return {"tens": 10 * self.count, "more": {"pair": np.full(2, self.count / 2)}, "_own": 1, "word": "a"}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 1
        return np.float32([1]), self.told()

    def step(self, action):
        self.count += 1
        return np.float32([self.count]), 1.0, self.count > self.length, False, self.told() | {"late": 0.5}


class Doubling(envs.BaseInfoDictReader):
    info_spec = {"twenties": Unbounded(1)}

    def __call__(self, info_dict, tensordict):
        return tensordict.set("twenties", torch.as_tensor(2.0 * info_dict["tens"]))


def vector(mode):
    return GymWrapper(
        SyncVectorEnv([Talker, lambda: Talker(3)], autoreset_mode=mode)
    ).auto_register_info_dict()


BATCHES = {
    "serial": lambda: envs.SerialEnv(
        2, [lambda n=n: GymWrapper(Talker(n)).auto_register_info_dict() for n in (2, 3)]
    ),
    **{mode.name: lambda mode=mode: vector(mode) for mode in AutoresetMode},
}


@pytest.mark.parametrize("name", BATCHES)
def test_each_info_stays_with_its_observation(name):
    env = BATCHES[name]()
    check_env_specs(env, steps=7)
    assert env.observation_keys == ["late", "observation", "tens", ("more", "pair")]
    steps = env.rollout(7, break_when_any_done=False)
    for part in (steps, steps["next"]):
        count = part["observation"][..., 0]
        assert part["tens"].dtype is torch.int64 and (part["tens"] == 10 * count).all()
        assert (part["more", "pair"] == count[..., None] / 2).all() and (
            part["late"] == (count > 1) / 2
        ).all()


def test_readers_add_up_and_resume():
    def make():
        env = GymWrapper(Talker(3)).set_info_dict_reader(default_info_dict_reader(["tens"]))
        return Collector(env.set_info_dict_reader(Doubling()), frames_per_batch=2)

    first, second = make(), make()
    batch = first.next()
    assert batch["tens"].tolist() == [10, 20] and batch["next", "twenties"].tolist() == [[40], [60]]
    second.load_state_dict(first.state_dict())
    assert second.next()["tens"].tolist() == [30, 10]


def test_looking_at_the_infos_keeps_a_seed_that_was_set():
    plain, informed = (envs.GymWrapper(TaxiEnv(), action_mask=False) for _ in range(2))
    plain.set_seed(7), informed.set_seed(7)
    assert torch.equal(
        informed.auto_register_info_dict().reset()["observation"], plain.reset()["observation"]
    )


@pytest.mark.parametrize(
    ("reader", "words"),
    [
        (default_info_dict_reader(["observation"]), "has the observations"),
        (default_info_dict_reader(["reward"]), "something else under that name"),
        (default_info_dict_reader(["word"]), "a spec that fits"),
        (default_info_dict_reader([("more", "pair")]), "a spec that fits"),
        (default_info_dict_reader(["late"], [Unbounded((), dtype=torch.int64)]), "a spec that fits"),
    ],
)
def test_an_entry_that_does_not_fit_is_refused(reader, words):
    with pytest.raises(SpecError, match=words):
        GymWrapper(Talker()).set_info_dict_reader(reader).rollout(2)


def test_only_gymnasium_can_be_chosen():
    with envs.set_gym_backend("gymnasium"):
        assert envs.gym_backend("spaces") is gymnasium.spaces and "CartPole-v1" in envs.GymEnv.available_envs
    with pytest.warns(UserWarning, match="not with Gym"):
        envs.set_gym_backend("gym").set()
    with pytest.raises(ValueError, match="not 'dm_control'"):
        envs.set_gym_backend("dm_control")
