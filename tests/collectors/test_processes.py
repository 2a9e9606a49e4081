from functools import partial

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential

from rollick._core.saving.states import load_state, save_state
from rollick.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from rollick.data import Bounded, LazyTensorStorage, ReplayBuffer
from rollick.envs import ParallelEnv, SerialEnv, TransformedEnv, VecNorm
from rollick.modules import AdditiveGaussianModule
from tests.envs.faulty_envs import Faulty, workers
from tests.envs.toy_envs import Counter, Diary, Wanderer

BOTH = [MultiSyncCollector, MultiAsyncCollector]


@pytest.fixture(autouse=True)
def nothing_is_left():
    before = workers()
    yield
    assert workers() <= before


def constant(value):
    layer = torch.nn.Linear(1, 1)
    layer.weight.data.zero_()
    layer.bias.data.fill_(value)
    return TensorDictModule(layer, ["observation"], ["action"])


def noisy():
    mean = TensorDictModule(torch.nn.Linear(2, 2), ["observation"], ["action"])
    return TensorDictSequential(mean, AdditiveGaussianModule(Bounded(-1, 1, (2,))))


def test_each_worker_gives_what_a_collector_would_in_worker_order():
    policy, options = noisy(), {"init_random_frames": 1, "max_frames_per_traj": 4}
    with MultiSyncCollector(
        [Wanderer] * 2, policy, frames_per_batch=20, total_frames=60, **options
    ) as collector:
        last = collector.set_seed(5)
        steps = torch.cat(list(collector), 1)
    assert steps.shape == (2, 30) and steps.names == [None, "time"]
    seed, ids = 5, steps["collector", "traj_ids"]
    for row in steps:
        alone = Collector(Wanderer, policy, frames_per_batch=10, total_frames=30, **options)
        seed = alone.set_seed(seed)
        assert (row.exclude("collector") == torch.cat(list(alone)).exclude("collector")).all()
    assert seed == last and not set(ids[0].tolist()) & set(ids[1].tolist())
    assert torch.equal(ids.diff() != 0, steps["next", "done"][:, :-1, 0])


@pytest.mark.parametrize(("how", "shape"), [("stack", (2, 3, 2)), (0, (6, 2)), (-1, (3, 4))])
def test_ways_to_join_batches_of_objects_from_nested_workers(how, shape):
    make = partial(ParallelEnv, 3, Diary, processes=1)
    with pytest.warns(UserWarning, match="frames_per_batch=10 .* 12 frames"):
        collector = MultiSyncCollector(make, num_workers=2, frames_per_batch=10, cat_results=how)
    with collector:
        batch = collector.next()
    assert batch.shape == shape and batch.reshape(-1)[1]["next", "notes"] == [1, 2, 3]


@pytest.mark.parametrize("kind", BOTH)
def test_weights_reach_every_worker_whole(kind):
    policy = constant(0.25)
    with kind([Counter] * 2, policy, frames_per_batch=4) as collector:

        def settled():
            batches = [collector.next()["action"] for _ in range(40)]
            assert all(len(batch.unique()) == 1 for batch in batches)
            return batches[-1].unique().item()

        policy.module.bias.data.fill_(0.5)
        assert settled() == 0.5  # it follows the policy until told when to update
        collector.update_policy_weights_()
        policy.module.bias.data.fill_(0.75)
        assert settled() == 0.5
        collector.update_policy_weights_(constant(-1).state_dict())
        assert settled() == -1
        with pytest.raises(KeyError, match="differ in the keys"):
            collector.update_policy_weights_({"other": torch.zeros(1)})


def test_an_exploration_schedule_reaches_the_workers():
    noise = AdditiveGaussianModule(Bounded(-9, 9, (1,)), sigma_end=0.0, annealing_num_steps=1)
    with MultiSyncCollector(
        [Counter] * 2, TensorDictSequential(constant(0), noise), frames_per_batch=8
    ) as collector:
        assert collector.next()["action"].all()
        noise.step(1)
        collector.update_policy_weights_()
        assert not collector.next()["action"].any()


def test_asynchronous_batches_are_counted_exactly_and_go_to_a_buffer():
    buffer = ReplayBuffer(storage=LazyTensorStorage(99))
    options = {"frames_per_batch": 6, "total_frames": 42, "init_random_frames": 12, "replay_buffer": buffer}
    with MultiAsyncCollector([Counter] * 2, constant(0.5), **options) as collector:
        assert list(collector) == [None] * 7
    assert len(buffer) == 42 and (buffer[:]["action"] != 0.5).sum() == 12


@pytest.mark.parametrize("kind", BOTH)
def test_a_saved_collector_goes_on(kind, tmp_path):
    make = partial(kind, [partial(SerialEnv, 2, Wanderer)] * 2, noisy(), frames_per_batch=12)
    with make() as first, make() as second:
        first.set_seed(0)
        earlier = first.next()["collector", "traj_ids"]
        save_state(tmp_path / "state", first.state_dict())
        if kind is MultiSyncCollector:
            second.load_state_dict(load_state(tmp_path / "state"))
            assert (first.next() == second.next()).all()
        else:
            with pytest.warns(UserWarning, match="not exactly"):
                second.load_state_dict(load_state(tmp_path / "state"))
            assert not torch.isin(second.next()["collector", "traj_ids"], earlier).any()


@pytest.mark.parametrize("kind", BOTH)
@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        ("raise", ZeroDivisionError, "own words"),
        ("die", RuntimeError, "worker 1 died"),
        ("hang", RuntimeError, "stuck"),
    ],
)
def test_a_fault_is_an_error_that_ends_the_workers(kind, fault, error, words):
    collector = kind([Faulty, partial(Faulty, fault, after=7)], frames_per_batch=4, timeout=2)
    with pytest.raises(error, match=words):
        for _ in collector:
            pass
    assert collector.closed


def test_a_replacement_has_the_current_weights_and_new_ids(tmp_path):
    makers = [Faulty, partial(Faulty, "die", after=4, once=tmp_path / "once")]
    with MultiSyncCollector(
        makers, constant(0), frames_per_batch=4, total_frames=12, max_restarts=1
    ) as collector:
        collector.update_policy_weights_(constant(0.5))
        with pytest.warns(RuntimeWarning, match="replaced"):
            steps = torch.cat(list(collector), 1)
    assert steps["observation"].squeeze(-1).tolist() == [[1, 2, 3, 4, 5, 1], [1, 2, 1, 2, 3, 4]]
    assert steps["collector", "traj_ids"][1].tolist() == [1, 1, 3, 3, 3, 3] and (steps["action"] == 0.5).all()


def test_bad_input():
    with pytest.raises(ValueError, match="Put one outside"):
        MultiSyncCollector([lambda: TransformedEnv(Counter(), VecNorm())], frames_per_batch=2)
    with pytest.raises(ValueError, match="batch sizes"):
        MultiSyncCollector([Counter, partial(SerialEnv, 2, Counter)], frames_per_batch=6)
    with pytest.raises(ValueError, match="cat_results"):
        MultiAsyncCollector([Counter], frames_per_batch=2, cat_results=0)


def test_a_resume_keeps_the_weights_and_the_mode_that_the_workers_had():
    def make():
        dropping = TensorDictModule(torch.nn.Dropout(), ["action"], ["action"])
        return MultiSyncCollector(
            [Counter], TensorDictSequential(constant(0.25), dropping), frames_per_batch=9
        )

    with make() as first, make() as second:
        first.policy[0].module.bias.data.fill_(0.5)
        first.update_policy_weights_(first.policy.eval())
        first.policy[0].module.bias.data.fill_(0.75)
        second.load_state_dict(first.state_dict())
        assert (second.next()["action"] == 0.5).all() and second.policy[0].module.bias == 0.75


def test_a_policy_whose_weights_cannot_be_sent():
    with pytest.raises(ValueError, match="Call it once first"):
        MultiSyncCollector([Counter], torch.nn.LazyLinear(1), frames_per_batch=2)
    collector = MultiSyncCollector(
        [Counter], lambda step: step.set("action", torch.ones(1)), frames_per_batch=2
    )
    with collector, pytest.warns(UserWarning, match="make it a module"):
        collector.update_policy_weights_()


def test_workers_share_the_statistics_of_the_env_that_they_were_given():
    def make():
        env = TransformedEnv(Counter(4), VecNorm(["observation"], ["standard"]))
        return env.transform, MultiSyncCollector([env] * 2, frames_per_batch=6)

    (norm, first), (resumed_norm, resumed) = make(), make()
    with first, resumed:
        evaluating = norm.frozen_copy()
        first.next()
        resumed.load_state_dict(first.state_dict())
        batch = first.next()
        assert torch.equal(batch["next", "standard"], resumed.next()["next", "standard"])
    # A worker's second batch starts from both workers' first, 1 to 4.
    known = torch.tensor([1.0, 2, 3, 4] * 2 + [5])
    assert torch.allclose(batch["next", "standard"][:, 0], (5 - known.mean()) / known.std(correction=0))
    seen = torch.tensor([1.0, 2, 3, 4, 5, 1, 2, 3] * 2)
    for each in (norm, evaluating, resumed_norm):
        assert each.loc["observation"].item() == pytest.approx(seen.mean().item())
        assert each.scale["observation"].item() == pytest.approx(seen.std(correction=0).item())
