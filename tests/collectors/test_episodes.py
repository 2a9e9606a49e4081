"""Whole episodes from a collector, collection in the background, and the evaluator."""

import inspect
import threading

import gymnasium
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential

from rollick._core.saving.states import load_state, save_state
from rollick.collectors import AsyncCollector, Collector, Evaluator, MultiCollector, split_trajectories
from rollick.data import LazyTensorStorage, ReplayBuffer
from rollick.envs import GymWrapper, SerialEnv, Transform, TransformedEnv, VecNorm
from rollick.modules import GRUModule, RandomPolicy
from tests.envs.toy_envs import Counter


class Counting(gymnasium.Env):
    """Counts from 1 for ``length`` steps, and pays the action."""

    observation_space = gymnasium.spaces.Box(0, 99, (1,))
    action_space = gymnasium.spaces.Box(-9, 9, (1,))

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.count = 1
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.count += 1
        return np.full(1, self.count, np.float32), float(action[0]), self.count > self.length, False, {}


def rows(*lengths):
    return SerialEnv(len(lengths), [lambda length=length: GymWrapper(Counting(length)) for length in lengths])


def constant(action):
    layer = torch.nn.Linear(1, 1)
    layer.load_state_dict({"weight": torch.zeros(1, 1), "bias": torch.full((1,), action)})
    return layer


def counts(steps):
    return steps["observation"].squeeze(-1).int().tolist()


def test_episodes_come_whole_in_both_formats_and_resume(tmp_path):
    def make(**options):
        return Collector(rows(2, 5), frames_per_batch=6, total_frames=24, trajs_per_batch=2, **options)

    short, long = [1, 2], [1, 2, 3, 4, 5]
    assert list(map(counts, make())) == [
        [short, short],
        [[*short, 0, 0, 0], long],
        [short, short],
        [[*short, 0, 0, 0], long],
    ]
    unbroken = list(map(counts, make(traj_format="cat")))
    assert unbroken == [short + short, short + long] * 2
    first, second = make(traj_format="cat"), make(traj_format="cat")
    first.next()
    save_state(tmp_path / "state", first.state_dict())
    second.load_state_dict(load_state(tmp_path / "state"))
    assert list(map(counts, second)) == unbroken[1:]


def test_a_buffer_gets_only_whole_episodes_and_none_that_a_reset_cut():
    buffer = ReplayBuffer(storage=LazyTensorStorage(99))
    collector = Collector(
        rows(4), frames_per_batch=3, total_frames=12, trajs_per_batch=5, replay_buffer=buffer
    )
    collector.next()
    collector.reset()
    assert [len(buffer) for _ in collector] == [0, 4, 8]
    assert counts(buffer[:]) == [1, 2, 3, 4] * 2


def test_nested_trajectories_have_no_padding():
    nested = split_trajectories(Collector(rows(2, 5), frames_per_batch=6).next(), as_nested=True)
    assert [row.flatten().tolist() for row in nested["observation"].unbind()] == [[1, 2], [1], [1, 2, 3]]


@pytest.mark.parametrize(
    "options",
    [
        {"traj_format": "cat"},
        {"trajs_per_batch": 1, "set_truncated": True},
        {"sync": True},
        {"backend": "rpc"},
    ],
)
def test_keywords_that_could_have_no_effect_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Collector(rows(2), frames_per_batch=2, **options)


def test_a_recurrent_policy_gets_its_transforms_once():
    memory = GRUModule(input_size=1, hidden_size=2, in_key="observation", out_key="features")
    policy = TensorDictSequential(memory, TensorDictModule(torch.nn.Linear(2, 1), "features", "action"))
    first = Collector(rows(2), policy, frames_per_batch=4, auto_register_policy_transforms=True)
    assert first.next()["recurrent_state"].flatten(2).any(-1).tolist() == [[False, True, False, True]]
    assert (
        Collector(first.env, policy, frames_per_batch=4, auto_register_policy_transforms=True).env
        is first.env
    )


class Watched(ReplayBuffer):
    """Lets a test wait for batches."""

    def __init__(self):
        super().__init__(storage=LazyTensorStorage(10_000))
        self.arrivals = threading.Semaphore(0)

    def extend(self, data):
        super().extend(data.reshape(-1))
        self.latest = data
        self.arrivals.release()

    def wait_for_action(self, action):
        while self.arrivals.acquire(timeout=60):
            if (self.latest["action"] == action).all():
                return True
        return False


@pytest.mark.parametrize("kind", [Collector, AsyncCollector])
def test_collection_in_the_background_takes_new_weights_and_pauses(kind):
    buffer = Watched()
    collector = kind(
        lambda: rows(3), policy_factory=lambda: constant(1.0), frames_per_batch=3, replay_buffer=buffer
    )
    collector.start()
    assert buffer.wait_for_action(1)
    collector.update_policy_weights_(constant(2.0))
    assert buffer.wait_for_action(2)
    with pytest.raises(RuntimeError, match=r"with collector\.pause"):
        collector.state_dict()
    with collector.pause():
        assert not collector.is_running() and collector.state_dict()["frames"] == buffer.write_count
    assert collector.is_running()
    collector.async_shutdown()
    assert not collector.is_running() and counts(buffer[:6]) == [1, 2, 3] * 2


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_an_error_in_the_background_reaches_the_caller():
    has_run = threading.Event()
    collector = Collector(
        rows(3), lambda _: has_run.set() or 1 / 0, frames_per_batch=3, replay_buffer=Watched()
    )
    collector.start()
    assert has_run.wait(60)
    with pytest.raises(ZeroDivisionError):
        collector.shutdown()
    assert collector.closed


def test_a_backend_makes_a_collector_with_workers():
    assert "frames_per_batch" in inspect.signature(Collector).parameters
    options = {"frames_per_batch": 4, "total_frames": 12, "trajs_per_batch": 2}
    with Collector(lambda: rows(3), num_collectors=2, sync=True, **options) as collector:
        assert isinstance(collector, MultiCollector)
        assert list(map(counts, collector)) == [[[1, 2, 3]] * 2] * 2


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_an_evaluation_does_not_favour_short_episodes(backend):
    policy, results = constant(1.0), []
    options = {"metrics_fn": lambda episodes: {"longest": episodes.shape[1]}, "on_result": results.append}
    with Evaluator(lambda: rows(30, 2), policy, num_trajectories=3, backend=backend, **options) as evaluator:
        result = evaluator.evaluate()
        assert result.pop("eval/fps") > 0
        expected = {"reward": 62 / 3, "reward_std": np.std([30, 30, 2], ddof=1), "episode_length": 62 / 3}
        expected |= {"num_episodes": 3, "longest": 30, "step": 0}
        assert result == pytest.approx({f"eval/{name}": value for name, value in expected.items()})
        assert evaluator.evaluate(constant(3.0), step=9)["eval/reward"] == pytest.approx(62)
    assert policy.bias == 1 and [result["eval/step"] for result in results] == [0, 9]


def test_an_evaluation_keeps_the_episodes_of_several_workers_apart():
    options = {"backend": "process", "collector_kwargs": {"num_collectors": 2}, "num_trajectories": 4}
    with Evaluator(lambda: rows(50), constant(1.0), **options) as evaluator:
        result = evaluator.evaluate()
    assert (result["eval/num_episodes"], result["eval/reward"], result["eval/reward_std"]) == (4, 50, 0)


class Gate(Transform):
    def __init__(self):
        super().__init__()
        self.opened, self.dumps = threading.Event(), []

    def _call(self, tensordict):
        self.opened.wait(60)
        return tensordict

    def dump(self, step):
        self.dumps.append(step)


@pytest.mark.parametrize(("busy_policy", "returns"), [("skip", [4]), ("queue", [4, 8]), ("error", [4])])
def test_a_triggered_evaluation_has_the_weights_of_that_moment(busy_policy, returns):
    policy, gate = constant(1.0), Gate()
    with Evaluator(rows(9).append_transform(gate), policy, max_steps=4, busy_policy=busy_policy) as evaluator:
        assert evaluator.trigger_eval()
        policy.bias.data += 1
        if busy_policy == "error":
            with pytest.raises(RuntimeError, match="pending"):
                evaluator.trigger_eval()
        else:
            assert evaluator.trigger_eval() == (busy_policy == "queue")
        assert evaluator.pending and evaluator.poll() is None
        gate.opened.set()
        assert [result["eval/reward"] for result in iter(evaluator.wait, None)] == returns
    assert gate.dumps == list(range(len(returns)))


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_an_evaluation_leaves_running_statistics_as_they_are(backend):
    env = TransformedEnv(Counter(4), VecNorm(["observation"]))
    env.rollout(2)
    with Evaluator(
        env, policy_factory=lambda: RandomPolicy(env.action_spec), num_trajectories=1, backend=backend
    ) as evaluator:
        evaluator.evaluate()
        evaluator.evaluate()
    assert env.transform.loc["observation"].item() == 2 and not env.transform.frozen
