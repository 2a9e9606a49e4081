"""Several agents in one env: PettingZoo's games and VMAS's worlds."""

import statistics

import imageio.v3 as imageio
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollick
from rollick._core.errors import SpecError
from rollick.cli import main
from rollick.envs import PettingZooWrapper
from rollick.training import evaluate, export, resume
from tests.training import toy_teams as games
from tests.training.short_runs import built, results, short, stopped

QUICK = {"hidden_sizes": [16], "num_envs": 8, "steps_per_batch": 16, "total_frames": 1500, "epochs": 4}
QUICK |= {"batch_size": 64, "learning_rate": 0.02, "eval_episodes": 40}
SPREAD = "pettingzoo/simple_spread_v4"


@pytest.fixture
def trained(tmp_path_factory):
    return lambda game, **changes: rollick.train(
        "ppo", game, out=tmp_path_factory.mktemp("run"), **QUICK | changes
    )


def play(policy, game, seed=0):
    """Yield the observations, the actions and the rewards of one episode of the bare game."""
    seen, _ = game.reset(seed=seed)
    policy.reset()
    while game.agents:
        seen = {agent: seen[agent] for agent in game.agents}
        actions = policy(seen)
        after, rewards, *_ = game.step(actions)
        yield seen, actions, rewards
        seen = after


def test_only_a_central_critic_sees_through_the_others_luck(trained):
    """A linear policy that follows noise is right by luck half the time, so each agent has its own."""

    def success(**changes):
        options = {"total_frames": 3000, "normalize_rewards": False, "reward_scale": 0.01, "hidden_sizes": []}
        options |= {"share_weights": False, "entropy_coeff": 0.1, "learning_rate": 0.05, "schedule": "linear"}
        return trained(games.Noisy, eval_episodes=100, **options, **changes).summary["eval_success_rate"]

    assert success() > 0.95 and success(central_critic=False) < 0.8


@pytest.mark.parametrize("share_weights", [True, False])
def test_agents_that_see_the_same_learn_to_take_turns(trained, share_weights):
    assert trained(games.Doorway, share_weights=share_weights).summary["eval_return_mean"] == 2


def test_an_agent_that_leaves_ends_only_its_own_episode(trained):
    run = trained(games.Leavers, total_frames=4000, entropy_coeff=0.01)
    # The best for b is to stay four times and then leave.
    assert run.summary["eval_return_of_a"] == 2 and run.summary["eval_return_of_b"] >= 5
    assert run.summary["eval_return_mean"] == (2 + run.summary["eval_return_of_b"]) / 2
    assert [list(actions) for _, actions, _ in play(run.policy(), games.Leavers())] == [["a", "b"]] + [
        ["b"]
    ] * 4


def test_what_an_absent_agent_does_teaches_nothing():
    with built("ppo", games.Leavers, steps_per_batch=20, capture=False, entropy_coeff=0.1) as loop:
        steps = loop._rows_to_learn_from(loop._collection.collect(0)[0])
        absent = ~steps["playing"]
        spoiled = {
            key: steps[key].masked_fill(absent[..., None], 9.0) for key in ("advantage", "value_target")
        }
        terms, others = (loop.learner.loss.terms(batch) for batch in (steps, steps.plus(spoiled)))
    assert 0 < absent.sum() < absent.numel() / 2
    assert all(terms[name] == others[name] for name in ("loss_objective", "loss_critic", "loss_entropy"))


class KeepsListing(games.Relay):
    """It ends both agents on its third step, and never empties ``agents``."""

    length = 3

    def leaves(self, agent, actions):
        return False

    def step(self, actions):
        outcome, self.agents = super().step(actions), ["a", "b"]
        return outcome


class Cuts(games.Relay):
    def step(self, actions):
        seen, rewards, ended, cut, infos = super().step(actions)
        return seen, rewards, cut, ended, infos


@pytest.mark.parametrize(
    ("game", "options", "playing", "done", "terminated"),
    [
        (games.Relay, {}, "110000", "011111", "011111"),
        (Cuts, {}, "110000", "011111", "001111"),
        (games.Relay, {"returns": True}, "110111", "011001", "011001"),
        (games.Relay, {"returns": True, "starts": False}, "000111", "111001", "111001"),
        (KeepsListing, {}, "111111", "001001", "001001"),
    ],
)
def test_an_agents_own_episode_has_the_right_ends(game, options, playing, done, terminated):
    with built("ppo", game, env_kwargs=options, capture=False) as loop:
        steps = loop._collection.collect(0)[0]
    keys = "playing", ("next", "reward"), ("next", "done"), ("next", "terminated")
    of_a = ["".join(map(str, steps[key][0, :, 0].flatten().int().tolist())) for key in keys]
    assert of_a == [playing, playing, done, terminated]


def test_an_agent_that_has_left_counts_with_its_last_info(tmp_path):
    assert short("ppo", tmp_path, games.Relay, total_frames=32).summary["eval_success_rate"] == 0.5


class MaskInInfo(games.Relay):
    """Only the forbidden action pays. The info also holds an array that grows."""

    def reward(self, agent, actions):
        return float(actions[agent] == 0)

    def info(self, agent):
        return {"action_mask": np.array([0, 1], np.int8), "path": np.zeros(self.random.integers(1, 9))}


class MaskAfterReset(games.Game):
    def info(self, agent):
        return {"action_mask": np.array([0, 1], np.int8)} if self.steps else {}


def test_a_mask_in_info_binds_an_agent_that_joins_late_and_is_never_ignored_in_silence():
    options = {"steps_per_batch": 24, "capture": False}
    with built("ppo", MaskInInfo, env_kwargs={"returns": True, "starts": False}, **options) as loop:
        steps = loop._collection.collect(0)[0]
    assert steps["playing"][..., 0].any() and not steps["next", "reward"].any()
    with built("ppo", MaskAfterReset, **options) as loop, pytest.warns(UserWarning, match="is not obeyed"):
        loop.advance()


@pytest.mark.parametrize(("game", "least"), [(games.Masked, 2), (games.Unlike, 2), (games.Forces, 1.9)])
def test_masked_and_unlike_agents_learn_and_play_the_bare_game(trained, game, least):
    run = trained(game, share_weights=game is games.Masked)
    assert run.summary["eval_return_mean"] >= least
    assert sum(statistics.fmean(rewards.values()) for *_, rewards in play(run.policy(), game())) >= least


class NewGenerator(games.Game):
    """A reset with no seed draws from the system's entropy, and the info differs from call to call."""

    length = 7

    def reset(self, seed=None, options=None):
        self.random = np.random.default_rng(seed)
        return super().reset(seed)

    def info(self, agent):
        return {"seconds": np.random.default_rng().random()}


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("reinforce", NewGenerator, {"total_frames": 160, "capture": False}),
        ("ppo", SPREAD, {"total_frames": 160}),
        ("a2c", games.Leavers, {"share_weights": False, "processes": 2, "total_frames": 160}),
        ("ppo", "vmas/balance", {"total_frames": 128, "env_kwargs": {"max_steps": 10}, "initial_std": 3.0}),
    ],
)
@pytest.mark.filterwarnings("error:The env's state")
def test_a_team_resumes_bit_for_bit(algorithm, env, settings, tmp_path):
    unbroken = short(algorithm, tmp_path / "unbroken", env, **settings)
    resume(stopped(algorithm, tmp_path / "broken", env, **settings), trust=True)
    assert results(tmp_path / "broken") == results(unbroken.path)


class Unseeded(games.Game):
    length = 7

    def reset(self, seed=None, options=None):
        return super().reset()


def test_a_game_that_cannot_be_played_again_says_so(tmp_path):
    path = stopped("ppo", tmp_path, Unseeded, total_frames=64, capture=False)
    with pytest.warns(UserWarning, match="could not be restored exactly"):
        assert resume(path, trust=True).finished


@pytest.mark.parametrize(("game", "suffix"), [(games.Game, ".onnx"), (games.Screens, ".pt2")])
def test_an_exported_team_acts_as_the_loaded_one(game, suffix, tmp_path):
    run = short("ppo", tmp_path / "run", game, total_frames=32, frame_stack=4, learning_rate=0.03)
    signature = export(run, file := tmp_path / f"policy{suffix}")
    assert "(action: int64[rows, 2]" in signature
    memory = [torch.zeros(1, 2, run.policy()._agent.memory_size)]
    for seen, actions, _ in play(run.policy(), game()):
        stacked = np.stack(list(seen.values()))[None]
        if suffix == ".onnx":
            import onnxruntime

            (chosen,) = onnxruntime.InferenceSession(file).run(None, {"observation": stacked})
        else:
            chosen, *memory = torch.export.load(file).module()(torch.from_numpy(stacked), *memory)
        assert chosen[0].tolist() == list(actions.values())


def test_a_loaded_team_plays_bare_vmas(tmp_path):
    import vmas

    def world(num_envs):
        return vmas.make_env("balance", num_envs, max_steps=3, n_agents=2, seed=0)

    with pytest.warns(UserWarning, match="cannot be imported by name"):
        policy = short("ppo", tmp_path, world, total_frames=32).policy()
    actions = policy(world(5).reset())
    assert [action.shape for action in actions] == [(5, 2)] * 2
    assert len(world(5).step(actions)[1]) == 2


def test_info_video_and_messages(tmp_path, capsys):
    run = short("ppo", tmp_path / "run", games.Game, total_frames=32, info_keys=["place"])
    assert evaluate(run, episodes=2, video=tmp_path / "team.gif").infos["info_place"] == 0.5
    assert imageio.imread(tmp_path / "team.gif")[:, 0, 0, 0].tolist() == [0, 100]
    with pytest.raises(ValueError, match=r"any of \['a', 'b'\], and got \['c'\]"):
        run.policy()({"c": np.zeros(1)})
    assert main(["check", "py:tests.training.toy_teams:Unlike"]) == 0
    assert "Each of 0, 1 sees:" in (said := capsys.readouterr().out) and "ppo, a2c or reinforce." in said


def wrapped_already():
    return PettingZooWrapper(games.Game())


def test_an_adapter_of_the_users_own_trains_too(trained):
    assert trained(wrapped_already).summary["eval_return_mean"] > 1.8


class ShowsAction(games.Game):
    def observation_space(self, agent):
        return spaces.Dict(action=spaces.Discrete(2))

    def shown(self, agent):
        return {"action": 0}


def test_an_observation_cannot_have_the_actions_name(tmp_path):
    with pytest.raises(SpecError, match="an observation called 'action'"):
        short("ppo", tmp_path / "run", ShowsAction)


def taking_turns():
    from pettingzoo.utils import parallel_to_aec

    return parallel_to_aec(games.Game())


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "message"),
    [
        ("dqn", games.Game, {}, "trains one agent, and .* has 2. Use ppo, a2c or reinforce"),
        ("ppo", games.Misfits, {}, "The agents differ in 'action': a has Categorical"),
        ("ppo", games.Game, {"recurrent_size": 4}, "A team has no GRU"),
        ("ppo", taking_turns, {}, "the agents take turns"),
        ("ppo", "vmas/balanse", {}, "Did you mean 'vmas/balance'"),
    ],
)
def test_what_cannot_be_a_team_is_told_why(algorithm, env, settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        short(algorithm, tmp_path / "run", env, **settings)
    assert not list(tmp_path.iterdir())
