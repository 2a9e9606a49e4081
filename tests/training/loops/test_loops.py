"""What the loops promise besides learning: statistics, state and schedules."""

import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
import torch

from rollick._core.saving.states import load_state, save_state
from rollick.training.runs.config import make_settings
from tests.training import toy_tasks as toys
from tests.training.short_runs import built


def test_on_policy_algorithms_refuse_stale_data():
    with pytest.raises(ValueError, match="stale"):
        make_settings("ppo", "CartPole-v1", {"collector": "processes", "asynchronous": True})


def test_the_learning_rate_and_the_clip_fall_together():
    with built("ppo", toys.Sign, total_frames=48, schedule="linear", schedule_clip=True) as loop:
        reports = [loop.advance() for _ in range(4)]
        rate = loop.learner.optimizers[0].param_groups[0]["lr"]
        assert (
            [rate] == reports[-1].values["learning_rate"] == [pytest.approx(loop.settings.learning_rate / 4)]
        )
        assert loop.learner.loss.clip_epsilon.item() == pytest.approx(0.05)


@pytest.mark.parametrize("changes", [{}, {"recurrent_size": 4}])
def test_the_learner_sees_a_batch_as_the_policy_did(changes):
    with built("ppo", toys.Everything, epochs=1, batch_size=0, **changes) as loop:
        for _ in range(3):
            assert loop.advance().means()["kl_approx"] == pytest.approx(0, abs=1e-6)


def test_the_collector_stores_only_what_the_learner_reads():
    with built("dqn", toys.Sign, warmup_frames=0) as loop:
        stored = set(loop._collection.collector._next_batch().values)
    following = ["observation", "reward", "done", "terminated"]
    following += ["_agent_return", "_agent_length", "_agent_info"]  # for the metrics
    assert stored == {"observation", "_agent_action", *[("next", name) for name in following]}


def test_every_row_is_in_one_minibatch_of_each_epoch():
    with built("ppo", toys.Sign, epochs=2, batch_size=5, capture=False) as loop:
        seen, terms = [], loop.learner.stages[0].terms
        loop.learner.stages[0].terms = lambda batch: seen.append(batch["input_vector"]) or terms(batch)
        loop.advance()
    assert [len(rows) for rows in seen] == [5, 5, 2] * 2
    first, second = torch.cat(seen[:3]), torch.cat(seen[3:])
    assert len(first.unique()) == 12 and torch.equal(first.unique(), second.unique())
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("algorithm", "task", "changes"),
    [
        ("ppo", toys.Everything, {"recurrent_size": 4, "epochs": 1, "schedule_clip": True}),
        ("dqn", toys.Masked, {"prioritized": True, "warmup_frames": 10, "target_interval": 4}),
        ("td3", toys.Aim, {"warmup_frames": 30, "updates_per_frame": 0.3, "n_steps": 2}),
    ],
)
def test_a_loop_goes_on_bit_for_bit_from_its_state(tmp_path, algorithm, task, changes):
    def four_batches(loop):
        return [(report.means(), report.values) for report in (loop.advance() for _ in range(4))]

    with built(algorithm, task, **changes) as first:
        first.advance()
        save_state(tmp_path / "state", {"loop": first.state_dict(), "generator": torch.get_rng_state()})
        if first.buffer is not None:
            first.buffer.dumps(tmp_path / "buffer")
        expected = four_batches(first)
    with built(algorithm, task, **changes) as second:
        if second.buffer is not None:
            second.buffer.loads(tmp_path / "buffer")
        state = load_state(tmp_path / "state")
        second.load_state_dict(state["loop"])
        torch.set_rng_state(state["generator"])
        assert four_batches(second) == expected
    torch.testing.assert_close(second.agent.state_dict(), first.agent.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("algorithm", "task"),
    [("dqn", toys.Sign), *[(name, toys.Aim) for name in ("ddpg", "td3", "sac", "redq")]],
)
def test_twice_the_td_error_is_twice_the_priority(algorithm, task):
    """Rewards so large that the networks' values do not matter make the error as large as the reward."""
    priorities = []
    for scale in (1e4, 2e4):
        changes = {"reward_scale": scale, "prioritized": True, "warmup_frames": 0, "updates_per_frame": 0.1}
        with built(algorithm, task, n_steps=1, **changes) as loop:
            loop.buffer.update_priority = lambda index, priority: priorities.append(priority.max().item())
            loop.advance()
    assert priorities[1] / priorities[0] == pytest.approx(2, rel=1e-2)


def test_replay_keeps_each_picture_once():
    with built(
        "dqn", toys.Everything, warmup_frames=1000, buffer_size=600, steps_per_batch=300, n_steps=1
    ) as loop:
        loop.advance()
        # Episodes of four steps show five pictures.
        assert loop.buffer.dump_bytes() / len(loop.buffer) < 1.3 * 84 * 84


def test_a_buffer_that_is_too_large_names_the_flags():
    with (
        pytest.raises(ValueError, match=r"--buffer-size.*--buffer-storage memmap"),
        built("dqn", toys.Everything, buffer_size=10**9) as loop,
    ):
        loop.advance()


def test_workers_share_one_set_of_statistics():
    with built("ppo", toys.Sign, collector="processes", workers=2, epochs=1, batch_size=0) as loop:
        for _ in range(3):
            # The ratio is 1 only if the workers had the learner's weights and statistics.
            assert loop.advance().means()["kl_approx"] == pytest.approx(0, abs=1e-6)
        assert loop.state_dict()["observations"]["count"] == loop.frames == 36


def test_asynchronous_workers_fill_the_buffer():
    with built("sac", toys.Aim, collector="processes", asynchronous=True, warmup_frames=6) as loop:
        reports = [loop.advance() for _ in range(4)]
        assert len(loop.buffer) == loop.frames == 24
        assert loop.buffer[:]["action"].count_nonzero() == 24
        assert "loss_qvalue" in reports[-1].means()


def test_compiling_changes_no_result(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))

    def trained(compiled):
        with built("ppo", toys.Sign, compile=compiled, epochs=1) as loop:
            loop.advance()
            return loop.agent.state_dict()

    # As in a new process, no plain call of a loss has set the new thread's modes before the compiled one.
    with ThreadPoolExecutor(1) as thread:
        weights = list(thread.map(trained, (True, False)))
    torch.testing.assert_close(*weights, atol=1e-5, rtol=1e-4)


def test_training_goes_on_where_there_is_no_compiler(monkeypatch):
    def missing_compiler(graph, inputs):
        raise FileNotFoundError("g++")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=missing_compiler))
    with pytest.warns(UserWarning, match=r"C\+\+ compiler"), built("a2c", toys.Sign, compile=True) as loop:
        assert "loss_objective" in loop.advance().means()


@pytest.mark.skipif(sys.platform != "linux", reason="the usual method differs")
@pytest.mark.parametrize("workers", [{"processes": 1}, {"collector": "processes", "workers": 1}])
def test_the_trainers_workers_are_never_forked(workers):
    multiprocessing.set_start_method("fork")
    others = set(multiprocessing.active_children())  # those of the session's fixtures
    with built("ppo", toys.Sign, **workers):
        parents = [
            psutil.Process(worker.pid).ppid() for worker in {*multiprocessing.active_children()} - others
        ]
    assert parents and os.getpid() not in parents
