"""Whole episodes, the evaluator and the recording tools give what TorchRL's do."""

import pytest
import torch


def pendulum(lib, steps=4):
    env = lib.envs.TransformedEnv(lib.envs.GymEnv("Pendulum-v1"), lib.envs.StepCounter(steps))
    env.set_seed(0)
    return env


def push(td):
    return td.set("action", torch.ones(1))


def whole_episodes(lib, traj_format):
    options = {"frames_per_batch": 10, "total_frames": 30, "trajs_per_batch": 3, "traj_format": traj_format}
    collector = lib.collectors.Collector(pendulum(lib), push, **options)
    return [batch.select("collector", "step_count", "action", ("next", "done")) for batch in collector]


@pytest.mark.parametrize("traj_format", ["padded", "cat"])
def test_whole_episodes(assert_parity, traj_format):
    assert len(assert_parity(whole_episodes, traj_format)) == 2


def evaluation(lib):
    env = pendulum(lib).append_transform(lib.envs.RewardScaling(loc=2, scale=1e-12))
    evaluator = lib.collectors.Evaluator(
        env, push, num_trajectories=3, metrics_fn=lambda steps: {"rows": len(steps)}
    )
    results = [evaluator.evaluate(), evaluator.evaluate(step=10), evaluator.evaluate()]
    evaluator.shutdown()
    return [{**result, "eval/fps": None} for result in results]


def test_the_evaluator(assert_parity):
    assert assert_parity(evaluation, atol=1e-3)[0]["eval/reward"] == 8


def csv_record(lib):
    import tempfile
    from pathlib import Path

    with tempfile.TemporaryDirectory() as folder:
        logger = lib.record.CSVLogger("run", folder)
        logger.log_scalar("train/loss", 1.5)
        logger.log_metrics({"train/loss": torch.tensor(2.0), "return": 3}, 10)
        logger.log_hparams({"a": 1, "b": {"c": 2}})
        env = lib.envs.GymEnv("CartPole-v1", from_pixels=True, categorical_action_encoding=True)
        env = env.append_transform(lib.record.VideoRecorder(logger, "video"))
        env.set_seed(0)
        env.rollout(4, lambda td: td.set("action", torch.tensor(1)))
        env.transform.dump()
        logger.close()
        files = {str(path.relative_to(folder)): path for path in Path(folder).rglob("*.*")}
        return {
            name: torch.load(path) if path.suffix == ".pt" else path.read_text()
            for name, path in files.items()
        }


def test_a_csv_record_with_video(assert_parity):
    assert len(assert_parity(csv_record)) == 4
