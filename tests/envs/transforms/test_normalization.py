import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollick.envs import ObservationNorm, SerialEnv, TransformedEnv, VecNorm
from tests.envs.toy_envs import BatchedCounter, Counter, NumpyCounter, Wanderer

KEYS = ["observation"]


@given(
    st.lists(st.integers(1, 5), min_size=1, max_size=3), st.sampled_from(["numpy", "torch", "self-resetting"])
)
def test_each_real_observation_counts_once(lengths, kind):
    if kind == "numpy":
        base = SerialEnv(len(lengths), NumpyCounter, create_env_kwargs=[{"length": n} for n in lengths])
    else:
        base = BatchedCounter(lengths, resets_itself=kind != "torch", auto_reset=kind != "torch")
    norm = VecNorm(KEYS, ["scaled"])
    steps = TransformedEnv(base, norm).rollout(9, break_when_any_done=False)
    after = steps["next", "observation"]
    seen = torch.cat([steps["observation"][steps["observation"] == 1], after[after.isfinite()]]).double()
    torch.testing.assert_close(norm.loc["observation"][0], seen.mean())
    torch.testing.assert_close(norm.scale["observation"][0], seen.std(correction=0).clamp_min(0.01))


def test_a_frozen_copy_follows_the_statistics_and_leaves_them():
    norm = VecNorm()
    training, evaluation = TransformedEnv(Counter(5), norm), TransformedEnv(Counter(9), norm.frozen_copy())
    stored = Counter(5).rollout(5)
    training.rollout(5)
    seen = evaluation.rollout(9)["observation"]
    assert norm.loc["observation"].item() == pytest.approx(3.5)
    assert seen[0].item() == pytest.approx(-2.5 / (35 / 12) ** 0.5)
    torch.testing.assert_close(norm(stored.clone())["observation"], seen[:5])
    torch.testing.assert_close(norm(stored.clone())["next", "observation"], seen[1:6])
    torch.testing.assert_close(norm.to_observation_norm()[0](stored)["observation"], seen[:5])
    other = VecNorm()
    other.load_state_dict(norm.state_dict())
    assert (other.loc == norm.loc).all()


def test_a_nan_raises_before_it_spoils_the_statistics():
    env = TransformedEnv(Wanderer(), VecNorm(KEYS))
    step = env.reset().set("action", torch.full((2,), torch.nan))
    before = env.transform.loc
    with pytest.raises(FloatingPointError, match="'observation'"):
        env.step(step)
    assert (env.transform.loc == before).all()


def test_rows_may_not_each_keep_statistics():
    with pytest.raises(ValueError, match="Put one outside"):
        SerialEnv(2, lambda: TransformedEnv(Counter(), VecNorm()))


@pytest.mark.parametrize("standard_normal", [True, False])
def test_measured_statistics_standardise_and_can_be_loaded(standard_normal):
    def make():
        return TransformedEnv(
            SerialEnv(2, Counter), ObservationNorm(in_keys=KEYS, standard_normal=standard_normal)
        )

    env, other = make(), make()
    with pytest.raises(RuntimeError, match="init_stats"):
        env.reset()
    with pytest.raises(ValueError, match="must include time"):
        env.transform.init_stats(12)
    env.transform.init_stats(12, reduce_dim=(0, 1), cat_dim=1)
    other.transform.load_state_dict(env.transform.state_dict())
    seen = other.rollout(6, break_when_any_done=False)["observation"]
    assert (seen.mean().item(), seen.std().item()) == pytest.approx((0, 1), abs=1e-6)
