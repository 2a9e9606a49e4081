"""Tests on a real Ray cluster. test_ray.py runs them, and they refuse to run outside its namespace."""

import itertools
import os
import signal
from functools import partial

import psutil
import pytest
import torch

import rollick
from benchmarks import loopback
from rollick._core.workers.pool import STOP_SIGNALS
from rollick.collectors import Evaluator, MultiSyncCollector, RayCollector
from rollick.training import Run, resume, sweep, train_seeds
from tests.envs.faulty_envs import Faulty
from tests.envs.toy_envs import Counter, Wanderer
from tests.training.experiments.tasks import TINY, DieOnce, SignalParent
from tests.training.short_runs import checkpoints, results, short

loopback.require_inside()

import ray  # noqa: E402
from ray.cluster_utils import Cluster  # noqa: E402

NODE = {"node_ip_address": "127.0.0.1", "resources": {"TPU": 0}}


def linear(size):
    return torch.nn.Linear(size, size)


def test_it_starts_a_ray_of_its_own_and_stops_it():
    with RayCollector(
        Counter, num_collectors=3, frames_per_batch=6, ray_init_config={"resources": {"TPU": 0}}
    ) as collector:
        assert ray.is_initialized() and collector.next().shape == (3, 2)
        family = psutil.Process().children(recursive=True)
        for member in family:
            if os.getpgid(member.pid) == os.getpgid(0):  # as a signal to the whole group would
                member.send_signal(signal.SIGTERM)
                member.send_signal(signal.SIGHUP)
        psutil.wait_procs(family, timeout=2)
        assert collector.next().shape == (3, 2) and collector.state_dict()["frames"] == 12
    assert not ray.is_initialized()
    assert not psutil.wait_procs(family, timeout=20)[1]


def test_a_run_that_is_stopped_in_any_way_resumes_to_the_same_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(ray, "init", partial(ray.init, resources={"TPU": 0}))

    def signal_the_group(status):
        if status.frames == 64:
            family = [
                each for each in psutil.Process().children(True) if os.getpgid(each.pid) == os.getpgid(0)
            ]
            for number, member in itertools.product(STOP_SIGNALS, family):
                member.send_signal(number)
            os.kill(os.getpid(), signal.SIGTERM)

    options = {"collector": "ray", "total_frames": 160, "capture": False}
    with pytest.raises(KeyboardInterrupt, match="checkpoint at 64"):
        short("dqn", tmp_path / "broken", on_progress=signal_the_group, **options)
    with pytest.raises(ZeroDivisionError):
        resume(tmp_path / "broken", on_progress=lambda status: 1 / (status.frames - 96))
    whole = short("dqn", tmp_path / "whole", **options | {"collector": "processes"})
    assert results(resume(tmp_path / "broken").path) == results(whole.path)


def test_an_unreachable_cluster_is_an_error(monkeypatch):
    with pytest.raises(ConnectionError, match="No Ray cluster answers"):
        RayCollector([Counter], frames_per_batch=2, address="127.0.0.1:6399", timeout=5)
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:6398")
    with pytest.raises(ConnectionError, match=r"answers at 127\.0\.0\.1:6398"):
        RayCollector([Counter], frames_per_batch=2, timeout=5)


@pytest.fixture(scope="class")
def cluster():
    cluster = Cluster(
        initialize_head=True, head_node_args={"include_dashboard": False, "num_cpus": 1, **NODE}
    )
    cluster.add_node(num_cpus=1, **NODE)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


class TestOnTwoNodes:
    def test_ppo_solves_cartpole(self, cluster, tmp_path):
        options = {"collector": "ray", "workers": 2, "ray_address": cluster.address, "total_frames": 50_000}
        run = rollick.train("ppo", "CartPole-v1", out=tmp_path / "run", eval_episodes=20, **options)
        assert run.summary["eval_return_mean"] >= 475 and not ray.is_initialized()

    def test_it_equals_the_process_collector_and_leaves_the_users_ray_running(self, cluster):
        ray.init(address=cluster.address)
        policy, results = linear(2), []
        for kind in (MultiSyncCollector, RayCollector):
            with kind([Wanderer] * 2, policy, frames_per_batch=20, init_random_frames=20) as collector:
                collector.set_seed(1)
                batches = [collector.next(), collector.next()]
                collector.update_policy_weights_(
                    {name: 2 * value for name, value in policy.state_dict().items()}
                )
                results.append(torch.cat([*batches, collector.next()], 1))
        assert (results[0] == results[1]).all() and ray.is_initialized()

    def test_an_exception_arrives_whole_from_an_asynchronous_worker(self, cluster):
        collector = RayCollector([partial(Faulty, "raise", after=7)], frames_per_batch=3, sync=False)
        assert [collector.next().shape for _ in range(2)] == [(3,), (3,)]
        with pytest.raises(ZeroDivisionError, match="own words") as caught:
            collector.next()
        assert "in maybe_fail" in "".join(caught.value.__notes__)

    def test_an_evaluator_plays_there(self, cluster):
        ray.init(address=cluster.address, ignore_reinit_error=True)
        with Evaluator(Counter, linear(1), num_trajectories=2, backend="ray") as evaluator:
            assert evaluator.evaluate()["eval/reward"] == 3

    def test_resources_that_can_never_be_met_are_an_error(self, cluster):
        with pytest.raises(RuntimeError, match="did not start within timeout=2 s"):
            RayCollector([Counter], frames_per_batch=2, remote_configs={"num_cpus": 99}, timeout=2)

    def test_seeds_and_trials_are_tasks_that_come_back_the_same(self, cluster, tmp_path, monkeypatch):
        monkeypatch.setattr(
            "rollick.training.experiments.cluster.TASKS_PER_PROCESS", 0
        )  # to import torch less often
        ray.init(address=cluster.address, ignore_reinit_error=True)
        options = {"cluster": cluster.address, "out": tmp_path / "seeds", "checkpoint_every": 32}
        options |= TINY | {"total_frames": 160}
        # Ray starts seed 0 again after its process dies. That time it stops this one, which saves both seeds.
        trouble = [DieOnce("seed0", tmp_path / "died"), SignalParent(os.getpid(), "seed0", signal.SIGTERM, 3)]
        with pytest.raises(KeyboardInterrupt):
            train_seeds("ppo", "CartPole-v1", "0-1", callbacks=trouble, **options)
        assert not os.path.exists(os.path.dirname((tmp_path / "died").read_text()))  # its folder on the node
        assert checkpoints(tmp_path / "seeds" / "seed0")[0].endswith("032")
        runs = list(train_seeds("ppo", "CartPole-v1", "0-1", **options).runs.values())
        assert checkpoints(runs[0].path) == ["000000000128", "000000000160"]
        with pytest.warns(UserWarning):
            found = sweep("ppo", "CartPole-v1", 1, final_seeds=1, **options | {"out": tmp_path / "sweep"})
        runs.append(Run(found.path / "trials" / "trial0"))
        for number, run in enumerate(runs):
            alone = rollick.train(
                "ppo", "CartPole-v1", config=run.path / "config.toml", out=tmp_path / str(number)
            )
            assert results(run.path) == results(alone.path)
        assert [run.settings.seed for run in runs[:2]] == [0, 1] and ray.is_initialized()

    def test_training_outlives_a_node_and_counts_every_frame_once(self, cluster, tmp_path):
        ray.init(address=cluster.address, ignore_reinit_error=True)
        [doomed] = cluster.worker_nodes

        def lose_a_node(status):
            if status.frames == 512:
                cluster.remove_node(doomed)
                cluster.add_node(num_cpus=1, **NODE)

        options = {
            "collector": "ray",
            "workers": 2,
            "max_restarts": 1,
            "total_frames": 1536,
            "log_every": 256,
        }
        with pytest.warns(RuntimeWarning, match="replaced"):
            run = rollick.train(
                "ppo",
                "CartPole-v1",
                out=tmp_path / "run",
                on_progress=lose_a_node,
                eval_episodes=2,
                **options,
            )
        assert [row["frames"] for row in run.metrics] == list(range(256, 1537, 256))
