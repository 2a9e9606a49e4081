"""A user's env, wrappers, encoder, algorithm and callbacks keep resume, evaluation and export."""

import pickle
import re

import gymnasium
import pytest
import torch

import rollick
from rollick._core.errors import SpecError
from rollick.cli import main
from rollick.envs import RewardScaling
from rollick.training import Callback, Run, evaluate, export, plot, resume
from rollick.training.runs.policy_file import read_policy
from tests.training import toy_tasks as toys
from tests.training import users_code
from tests.training.short_runs import results, short, stopped
from tests.training.users_code import PREFIX

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be imported")
PLAIN = {"capture": False, "total_frames": 96}
MADE = users_code.Linear({"observation": torch.zeros(1)})


class Counter(Callback):
    def __init__(self):
        self.batches, self.events = 0, []

    def on_start(self, status):
        self.events.append("start")

    def on_batch(self, status):
        self.batches += 1
        status.log("batches", self.batches)

    def on_evaluation(self, status):
        self.events.append(status.evaluation.mean)

    def on_end(self, status):
        self.events.append("end" if status.evaluation else "cut short")

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


class Ported(Callback):
    def _on_step(self):
        return False


class Mismasked(toys.Sign):
    def action_masks(self):
        return [True] * 3


def cartpole():
    return gymnasium.make("CartPole-v1")


@pytest.mark.parametrize("env", [cartpole(), cartpole, lambda: cartpole()])
def test_the_built_envs_id_chooses_the_preset(env, tmp_path):
    named, given = short("ppo", tmp_path / "named", **PLAIN), short("ppo", tmp_path / "given", env, **PLAIN)
    assert (given.settings.preset, given.settings.gamma) == ("CartPole-v1", 0.98)
    assert results(given.path) == results(named.path)
    assert short("ppo", tmp_path / "other", env, preset="Acrobot-v1", **PLAIN).settings.gae_lambda == 0.94


def test_an_env_with_no_name_is_asked_for_again(tmp_path):
    with pytest.warns(UserWarning, match="pass env= again"):
        path = stopped("ppo", tmp_path / "broken", toys.Sign(length=3), **PLAIN)
    with pytest.raises(ValueError, match="pass it again as env="):
        resume(path)
    run = resume(path, env=lambda: toys.Sign(length=3))
    assert results(path) == results(short("ppo", tmp_path / "whole", toys.Sign(length=3), **PLAIN).path)
    assert evaluate(run).lengths == (3, 3)
    assert evaluate(path, env=toys.Sign, env_kwargs={"length": 5}).lengths == (5, 5)


@pytest.mark.parametrize("collection", [{}, {"collector": "processes"}])
def test_all_at_once_resumes_bit_for_bit_and_only_on_trust(collection, tmp_path):
    wrappers = [
        (gymnasium.wrappers.TimeLimit, {"max_episode_steps": 5}),
        "rollick.envs:RewardScaling loc=0 scale=2",
    ]
    options = {
        "env_kwargs": {"length": 7},
        "wrappers": wrappers,
        "encoder": users_code.Encoder,
        "penalty": 0.5,
    }
    options |= {"total_frames": 192, "eval_every": 64, **collection}
    whole = short(users_code.Decayed, tmp_path / "whole", toys.Mixed, callbacks=[Counter()], **options)
    path = stopped(users_code.Decayed, tmp_path / "broken", toys.Mixed, callbacks=[Counter()], **options)
    for work in (resume, evaluate, rollick.load, lambda run: export(run, tmp_path / "policy.pt2")):
        with pytest.raises(PermissionError, match="--trust"):
            work(path)
    resume(path, trust=True, callbacks=[Counter()])
    assert results(path) == results(whole.path)
    assert (path / "best.safetensors").read_bytes() == (whole.path / "best.safetensors").read_bytes()
    assert whole.metrics[-1]["batches"] == 6 and whole.metrics[-1]["episode_length"] == 5
    assert whole.metrics[-1]["loss_penalty"] > 0
    assert plot(path, tmp_path / "curve.png").exists()


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_an_encoder_is_trained_captured_and_exported(algorithm, tmp_path, recwarn):
    run = short(algorithm, tmp_path, "Pendulum-v1", encoder=PREFIX + "Encoder", total_frames=128)
    assert not [warning for warning in recwarn if re.search("capture|export", str(warning.message))]
    weights = read_policy(tmp_path / "policy.safetensors").weights
    assert weights["trunk.encoder.network.layers.1.running_mean"].any()
    export(run, tmp_path / "policy.pt2")
    seen = torch.randn(3, 3)
    torch.testing.assert_close(
        torch.export.load(tmp_path / "policy.pt2").module()(seen), rollick.load(run)(seen)
    )


def test_an_encoder_that_cannot_be_exported_is_named_at_the_start(tmp_path):
    seen = []
    with pytest.warns(UserWarning, match="Branching trains, but cannot be exported") as caught:
        short(
            "ppo",
            tmp_path,
            encoder=users_code.Branching,
            on_progress=lambda _: seen.append(len(caught)),
            **PLAIN,
        )
    assert seen[0] > 0


def test_replays_follow_a_value_that_the_encoder_reads(tmp_path, monkeypatch):
    def anneal(status):
        monkeypatch.setattr(users_code, "GAIN", 1.0 if status.frames < 160 else -3.0)

    options = {"encoder": users_code.Scaled, "on_progress": anneal, "total_frames": 224, "log_every": 32}
    plain, replayed = (short("ppo", tmp_path / str(on), capture=on, **options) for on in (False, True))
    for ours, theirs in zip(replayed.metrics, plain.metrics, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)


def test_an_encoder_that_learns_outside_its_state_dict_is_named(tmp_path):
    with (
        pytest.warns(UserWarning, match="The update runs as plain torch.*replaces the tensor 'mean'"),
        pytest.warns(UserWarning, match="Centred now gives other features"),
    ):
        short("ppo", tmp_path, encoder=users_code.Centred, total_frames=64)


def test_the_command_trains_a_users_algorithm_with_its_own_flags(tmp_path):
    line = f"train {PREFIX}Decayed CartPole-v1 --penalty 2 --total-frames 64 --eval-episodes 1 --no-capture"
    extras = ["--wrappers", "gymnasium.wrappers:TimeLimit", "max_episode_steps=4", "--out", str(tmp_path)]
    assert main([*line.split(), *extras, "--env-kwargs", "sutton_barto_reward=True"]) == 0
    assert Run(tmp_path, trust=True).settings.penalty == 2
    assert (Run(tmp_path).summary["eval_length_mean"], Run(tmp_path).summary["eval_return_mean"]) == (4, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env_kwargs": {"lenght": 3}}, "env_kwargs.*'lenght'.*Did you mean 'length'"),
        ({"env_kwargs": {"length": None}}, "env_kwargs must be a table"),
        ({"wrappers": ["gymnasium.wrappers:TimeLimt"]}, "Did you mean 'TimeLimit'"),
        (
            {"wrappers": ["gymnasium.wrappers:TimeLimit"]},
            "TimeLimit does not take these wrappers.*max_episode_steps",
        ),
        ({"wrappers": [RewardScaling(0, 2), "gymnasium.wrappers:Autoreset"]}, "before any transform"),
        ({"wrappers": ["gymnasium.wrappers:NormalizeObservation"]}, "--normalize-observations"),
        ({"encoder": users_code.Unflattened}, r"Unflattened gave .* shape \[2, 6, 1\]"),
        ({"wrappers": [gymnasium.wrappers.TimeLimit(toys.Sign(), 3)]}, "wrappers holds a TimeLimit"),
        ({"wrappers": [gymnasium.wrappers.GrayscaleObservation]}, "Raised by the wrapper .*Grayscale"),
        ({"encoder": users_code.Projected}, "Projected gives other features.*register_buffer"),
        ({"encoder": lambda spec: MADE}, "same weights at each call"),
        ({"encoder": MADE}, "The encoder is a Linear that is made already"),
        ({"encoder": lambda: MADE}, r"The encoder .* one argument: .*'observation' of shape \[1\]"),
        ({"encoder": lambda spec: torch.nn.Linear(1, 4)}, "The encoder .* was given a dict"),
        ({"init_from": "no/such/run"}, "init_from: There is no run"),
        ({"callbacks": [Ported()]}, "Ported has _on_step, which would never be called"),
        ({"preset": "CartPol-v1"}, "no preset for 'CartPol-v1'"),
        ({"stop_at_return": 3}, "--eval-every"),
    ],
)
def test_a_mistake_is_named_before_a_folder_is_made(options, message, tmp_path):
    asserted = [AssertionError] if "Grayscale" in message else []  # by that wrapper, in older Gymnasiums
    with pytest.raises((ValueError, TypeError, FileNotFoundError, *asserted), match=message):
        short("ppo", tmp_path / "run", toys.Sign, **options)
    assert not list(tmp_path.iterdir())


def test_a_mask_of_the_wrong_shape_is_named_before_a_folder_is_made(tmp_path):
    with pytest.raises(SpecError, match=r"action mask of 3 flags\. Give 2"):
        short("ppo", tmp_path / "run", Mismasked)
    assert not list(tmp_path.iterdir())


def test_a_callback_that_returns_false_is_told_how_to_stop(tmp_path):
    class Quitter(Callback):
        def on_batch(self, status):
            return False

    with pytest.warns(UserWarning, match=r"Quitter.on_batch returned False.*status.stop\(\)"):
        short("ppo", tmp_path, callbacks=[Quitter()], **PLAIN)


def test_a_made_env_is_evaluated_without_the_runs_keywords(tmp_path):
    run = short("ppo", tmp_path, toys.Sign, env_kwargs={"length": 2}, **PLAIN)
    assert evaluate(run, env=toys.Sign(length=5)).lengths == (5, 5)


def test_a_callback_cannot_log_into_a_column_of_the_update(tmp_path):
    with pytest.raises(ValueError, match="'loss_critic' is logged, and the update has a term of that name"):
        short(
            "ppo",
            tmp_path,
            on_progress=lambda status: status.frames and status.log("loss_critic", 1),
            **PLAIN,
        )


def test_a_callback_sees_the_run_and_can_finish_it(tmp_path):
    class Stopper(Counter):
        def on_batch(self, status):
            if status.frames == 64:
                self.metrics, self.policy = status.metrics, status.policy
                status.stop()

    stopper = Stopper()
    run = short("ppo", tmp_path, callbacks=[stopper], capture=False)
    assert stopper.events == ["start", run.summary["eval_return_mean"], "end"]
    assert stopper.metrics["frames"] == run.summary["frames"] == run.metrics[-1]["frames"] == 64
    assert {"loss_critic", "explained_variance", "grad_norm", "learning_rate"} <= stopper.metrics.keys()
    seen = torch.randn(50, 4)
    assert torch.equal(pickle.loads(pickle.dumps(stopper.policy))(seen), rollick.load(run)(seen))
    (tmp_path / "summary.json").unlink()  # as if it had been killed just before
    with pytest.warns(UserWarning, match="had a callback Stopper"):
        assert resume(tmp_path).summary["frames"] == 64


def test_a_run_stops_at_its_target_and_keeps_its_best_policy(tmp_path):
    options = {
        "learning_rate": 0.02,
        "epochs": 4,
        "eval_every": 64,
        "eval_episodes": 20,
        "total_frames": 9000,
    }
    run = short("ppo", tmp_path, toys.Sign, stop_at_return=3.5, capture=False, **options)
    scores = [row["eval_return"] for row in run.metrics if "eval_return" in row]
    assert scores[-1] >= 3.5 > max(scores[:-1], default=0) and run.summary["frames"] < 9000
    assert evaluate(run, best=True).mean == max(scores)
    assert evaluate(run, stochastic=True).returns != evaluate(run).returns
    assert set(rollick.load(run, stochastic=True)(torch.zeros(200, 1)).tolist()) == {0, 1}


def test_a_run_starts_from_anothers_networks(tmp_path):
    first = short("sac", tmp_path / "first", **PLAIN)
    started = []
    watch = {"on_progress": lambda status: started.append(status.policy) if not status.frames else None}
    short("sac", tmp_path / "second", init_from=first, seed=1, **watch, **PLAIN)
    seen = torch.randn(5, 3)
    assert torch.equal(started[0](seen), rollick.load(first)(seen))
    with pytest.raises(
        ValueError, match=r"init_from.* head\.network\.0\.weight is \[9, 3\] here, and \[8, 3\]"
    ):
        short("sac", tmp_path / "third", init_from=first, hidden_sizes=[9])
    assert not (tmp_path / "third").exists()
