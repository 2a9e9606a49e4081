"""V-trace against the sums in its paper."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import rollick
from rollick.objectives import A2CLoss, ValueEstimators
from rollick.objectives.value import GAE, VTrace
from rollick.objectives.value.functional import vtrace_advantage_estimate
from tests.objectives.every_loss import batch_of, networks


def by_its_sums(gamma, ratio, value, next_value, reward, done, terminated, rho_limit, c_limit):
    """Return the advantages and the value targets of ``[time, ...]``."""
    rho, c, ahead = (
        ratio.clamp_max(rho_limit),
        ratio.clamp_max(c_limit),
        torch.where(terminated, 0.0, next_value),
    )
    corrections = []
    for start in range(len(reward)):
        total, weight = 0.0, 1.0
        for t in range(start, len(reward)):
            total = total + weight * rho[t] * (reward[t] + gamma * ahead[t] - value[t])
            weight = weight * gamma * c[t] * ~done[t]
        corrections.append(total)
    later = torch.stack([*corrections[1:], torch.zeros_like(value[0])]) * ~done
    return rho * (reward + gamma * (ahead + later) - value), value + torch.stack(corrections)


@settings(max_examples=8)
@given(
    shape=st.sampled_from([(1, 1), (6, 1), (5, 3, 1), (4, 2, 2)]),
    limits=st.sampled_from([(1.0, 1.0), (2.0, 0.5)]),
    with_gradient=st.booleans(),
)
def test_the_function_equals_the_sums_in_value_and_gradient(shape, limits, with_gradient):
    numbers = torch.randn(5, *shape, dtype=torch.float64, requires_grad=with_gradient)
    log_pi, log_mu, *steps = numbers
    done = torch.rand(shape) < 0.3
    steps += [done, done & (torch.rand(shape) < 0.5)]
    found = vtrace_advantage_estimate(0.9, log_pi, log_mu, *steps, *limits, time_dim=0)
    expected = by_its_sums(0.9, (log_pi - log_mu).exp(), *steps, *limits)
    assert_close(found, expected, rtol=1e-10, atol=1e-10)
    if with_gradient:
        assert_close(
            *[torch.autograd.grad((a * b).sum(), numbers, retain_graph=True) for a, b in (found, expected)]
        )


@pytest.mark.parametrize("name", ["ppo", "recurrent ppo"])
def test_on_the_policys_own_steps_it_is_the_whole_return_also_where_episodes_are_joined(name):
    (actor, critic), steps = networks(name), batch_of(name)
    steps["next", "done"] = steps["next", "terminated"]
    steps["collector", "traj_ids"] = (torch.arange(steps.shape[-1]) // 2).expand(steps.shape)
    if name == "ppo":
        steps["action_log_prob"] = actor.get_dist(steps.copy()).log_prob(steps["action"]).detach()
    else:
        steps["action_log_prob"].fill_(-99.0)  # which the limits make a ratio of 1
    found = VTrace(gamma=0.9, actor_network=actor, value_network=critic)(steps.clone())
    assert_close(found.to_dict(), GAE(gamma=0.9, lmbda=1.0, value_network=critic)(steps).to_dict())


def test_it_follows_its_losss_actor_and_may_be_copied_captured_and_compiled():
    (actor, critic), steps, (other, _) = networks("a2c"), batch_of("a2c"), networks("a2c")
    loss = A2CLoss(actor, critic).make_value_estimator(ValueEstimators.VTrace, rho_thresh=2.0)
    loss.actor_network = other
    loss(steps.copy())
    estimator = loss.value_estimator
    expected = VTrace(gamma=0.99, actor_network=other, value_network=critic, rho_thresh=2.0)(steps.copy())
    compiled = torch.compile(estimator, fullgraph=True, backend="eager")
    for call in estimator, copy.deepcopy(estimator), rollick.capture(estimator, strict=True), compiled:
        assert_close(call(steps.copy())["advantage"], expected["advantage"])
    assert not list(estimator.parameters())
    with pytest.raises(KeyError, match="action_log_prob"):
        estimator(steps.exclude("action_log_prob"))
