"""Losses and estimators on flat batches, and under a recording, which cannot follow a value into Python."""

import copy
import functools
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

import rollick.data
import rollick.modules
from rollick._core.batch import Batch
from rollick._core.compat.tensordict import flatten
from rollick.modules import MLP, BatchRenorm1d, NoisyLinear, reset_noise
from rollick.objectives import FlatAdam, LossModule, SACLoss
from rollick.objectives.value import GAE, TD0Estimator, TD1Estimator
from tests.objectives.every_loss import NAMES, PLAIN, batch_of, loss_and_batch, loss_of, networks
from tests.objectives.off_policy.cases import DISCRETE, Networks, make_batch
from tests.recording import Recording


def value_and_gradient(loss, batch):
    torch.manual_seed(1)
    terms = loss.terms(batch)
    total = sum(term for name, term in terms.items() if name[:4] == "loss")
    return terms, torch.autograd.grad(total, list(loss.parameters())), batch.values, torch.rand(1)


@pytest.mark.parametrize("name", NAMES)
def test_terms_equal_forward_and_change_no_state(name):
    loss, steps = loss_and_batch(name)
    batch, state = Batch.of(steps), copy.deepcopy(loss.state_dict())
    terms = value_and_gradient(loss, batch)[0]
    torch.manual_seed(1)
    assert_close(terms, flatten(loss(steps)), rtol=0, atol=0)
    assert_close(batch.values, flatten(steps), rtol=0, atol=0)
    assert_close(loss.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_a_recorded_loss_reads_no_value_and_draws_the_same_numbers(name):
    loss, steps = loss_and_batch(name)
    with Recording():
        recorded = value_and_gradient(loss, Batch.of(steps))
    assert_close(recorded, value_and_gradient(loss, Batch.of(steps)))


@pytest.mark.parametrize("name", [*PLAIN, "renormalised crossq", "noisy dqn"])
def test_captured_updates_equal_plain_ones(name):
    *variant, name = name.split()
    modules, steps = networks(name), batch_of(name)
    for stack in [
        part for network in modules for part in network.modules() if variant and isinstance(part, MLP)
    ]:
        stack[1] = BatchRenorm1d(5, warmup_steps=1) if name == "crossq" else NoisyLinear(5, 5)
    start = loss_of(name, modules)
    results = []
    for wrap in (lambda function: function), functools.partial(rollick.capture, strict=True):
        loss = copy.deepcopy(start).train()
        # A bias before a norm has no gradient but rounding, which a small eps would magnify.
        optimizer = FlatAdam(loss.parameters(), eps=1e-3)

        def update(batch, loss=loss, optimizer=optimizer):
            loss.apply(reset_noise)
            total = sum(term for key, term in loss(batch).items() if key.startswith("loss"))
            optimizer.zero_grad()
            total.backward()
            optimizer.step()
            return total.detach()

        torch.manual_seed(0)
        function = wrap(update)
        results.append(([function(steps.copy()) for _ in range(3)], loss.state_dict()))
    assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", [*DISCRETE[1:], "td3bc", "tqc", "crossq", "bc"])
def test_terms_compile_as_one_graph(name):
    loss, steps = loss_and_batch(name)
    torch.compiler.reset()
    compiled = SimpleNamespace(
        terms=torch.compile(loss.terms, fullgraph=True, backend="eager"), parameters=loss.parameters
    )
    assert_close(*[value_and_gradient(each, Batch.of(steps)) for each in (compiled, loss)])


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("kind", [GAE, TD0Estimator, TD1Estimator])
def test_a_recorded_estimate_is_what_forward_writes(kind, shifted):
    options = {"lmbda": 0.8} if kind is GAE else {}
    estimator = kind(gamma=0.9, value_network=Networks(rollick).v_network(), shifted=shifted, **options)
    steps = make_batch("sac", size=(64, 33))
    given = flatten(steps)
    with Recording():
        estimates = estimator.estimate(Batch(dict(given), (64, 33)))
    assert_close(given | estimates, flatten(estimator(steps)))


def test_terms_follow_a_subclass_that_defines_forward():
    class Own(LossModule):
        def forward(self, tensordict):
            tensordict["td_error"] = tensordict["next", "reward"].abs()
            return TensorDict(loss=tensordict["td_error"].sum())

    class Penalised(SACLoss):
        def forward(self, tensordict):
            return super().forward(tensordict).set("loss_penalty", torch.ones(()))

    batch, nets = Batch.of(make_batch("sac")), Networks(rollick)
    assert Own().terms(batch) == {"loss": batch["td_error"].sum()}
    terms = Penalised(nets.stochastic_actor(), nets.q_network()).terms(batch)
    assert {"loss_actor", "loss_penalty"} <= terms.keys()
    assert batch["td_error"].shape == (6,)
    with pytest.raises(NotImplementedError, match="forward"):
        LossModule()(make_batch("sac"))
