import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions, tensor
from torch.testing import assert_close

from rollick.modules import (
    IndependentNormal,
    MaskedCategorical,
    NormalParamExtractor,
    OneHotCategorical,
    TanhDelta,
    TanhNormal,
    TruncatedNormal,
)

BOUNDS = st.sampled_from(
    [(-1.0, 1.0), (-2.0, 2.0), (0.1, 0.7), (100.0, 101.0), (tensor([-1.0, 0.0]), tensor([3.0, 0.3]))]
)


def tanh_normal_reference(loc, scale, low, high):
    low, high = (torch.as_tensor(end, dtype=loc.dtype) for end in (low, high))
    stretch = distributions.AffineTransform((high + low) / 2, (high - low) / 2)
    squashed = distributions.TransformedDistribution(
        distributions.Normal(loc, scale), [distributions.TanhTransform(), stretch]
    )
    return distributions.Independent(squashed, 1)


@given(batch=st.lists(st.integers(1, 3), max_size=2), bounds=BOUNDS)
def test_tanh_normal_equals_the_change_of_variables_in_value_and_gradient(batch, bounds):
    low, high = (torch.as_tensor(end, dtype=torch.float64) for end in bounds)
    loc = torch.randn(*batch, 2, dtype=torch.float64, requires_grad=True)
    scale = torch.rand_like(loc).add(0.1).requires_grad_()
    ours, reference = TanhNormal(loc, scale, low=low, high=high), tanh_normal_reference(loc, scale, low, high)
    own = ours.rsample((3,))
    for action, log_prob in (
        (own, ours.log_prob(own)),
        ours.rsample_and_log_prob(),
        (own.data, ours.log_prob(own.data)),
    ):
        expected = reference.log_prob(action)
        assert_close(log_prob, expected)
        assert_close(
            *[torch.autograd.grad(x.sum(), (loc, scale), retain_graph=True) for x in (log_prob, expected)]
        )


@given(loc=st.floats(-1e3, 1e3), log_scale=st.floats(-9, 4), bounds=BOUNDS, safe=st.booleans())
def test_extreme_parameters_give_actions_in_range_and_finite_gradients(loc, log_scale, bounds, safe):
    low, high = bounds
    loc = torch.full((4, 2), loc, requires_grad=True)
    scale = torch.full((4, 2), math.exp(log_scale), requires_grad=True)
    squashed = TanhNormal(loc, scale, low=low, high=high, safe_tanh=safe)
    action = squashed.rsample()
    for value in action, squashed.deterministic_sample, TanhDelta(loc, low, high, safe=safe).sample():
        assert ((value >= low) & (value <= high)).all()
    edges = [torch.zeros(4, 2) + end for end in bounds]
    total = sum(squashed.log_prob(value).sum() for value in (action, action.detach(), *edges))
    assert total.isfinite() and all(
        grad.isfinite().all() for grad in torch.autograd.grad(total, (loc, scale))
    )


def test_a_saturated_tanh_normal_scores_its_own_samples_exactly():
    narrow = TanhNormal(tensor([20.0]), tensor([1.0]))
    torch.manual_seed(1)
    unsquashed = 20 + torch.randn(5, 1).double()
    torch.manual_seed(1)
    log_prob = narrow.log_prob(narrow.sample((5,)))
    expected = distributions.Normal(20.0, 1.0).log_prob(unsquashed) + 2 * unsquashed - math.log(4)
    assert_close(log_prob, expected.float().squeeze(-1))
    assert narrow.log_prob(narrow.deterministic_sample).item() == pytest.approx(37.7, abs=0.01)


def test_tanh_loc_keeps_tanh_normal_centered_between_its_bounds():
    distribution = TanhNormal(torch.zeros(1), torch.ones(1), low=0, high=10, tanh_loc=True)
    assert distribution.deterministic_sample.item() == 5


def test_the_options_of_tanh_normal():
    loc, scale = torch.full((5, 3, 2), 50.0), torch.ones(2)
    assert [TanhNormal(loc, scale, event_dims=n).log_prob(loc * 0).shape for n in (0, 1, 2)] == [
        (5, 3, 2),
        (5, 3),
        (5,),
    ]
    assert_close(TanhNormal(loc, scale, upscale=0.5, tanh_loc=True).deterministic_sample, (loc / 100).tanh())
    assert (TanhNormal(loc, scale).sample() < 1).all() and (
        TanhNormal(loc, scale, safe_tanh=False).sample() == 1
    ).all()
    with pytest.raises(NotImplementedError, match="deterministic_sample"):
        _ = TanhNormal(loc, scale).mode


def test_independent_normal_equals_torchs():
    loc, scale, value = torch.randn(4, 3), torch.rand(3) + 0.1, torch.randn(2, 4, 3)
    ours, theirs = (
        IndependentNormal(loc, scale),
        distributions.Independent(distributions.Normal(loc, scale), 1),
    )
    assert_close(
        [ours.log_prob(value), ours.entropy(), ours.mode, ours.deterministic_sample, ours.variance],
        [theirs.log_prob(value), theirs.entropy(), loc, loc, theirs.variance],
    )
    assert_close(distributions.kl_divergence(ours, theirs), torch.zeros(4))
    assert_close(ours.sample((4000,)).std(0), scale.expand(4, 3), atol=0.05, rtol=0)
    assert IndependentNormal(loc * 100, scale, upscale=2, tanh_loc=True).mean.abs().max() <= 2


def test_tanh_delta_has_all_its_mass_on_one_point():
    param = torch.randn(3, 2)
    delta = TanhDelta(param, -2, 2)
    assert_close([delta.rsample(), delta.mode, delta.mean, delta.sample((4,))[3]], [2 * param.tanh()] * 4)
    assert delta.log_prob(delta.mode + tensor([[0.0], [0.0], [0.1]])).tolist() == [
        math.inf,
        math.inf,
        -math.inf,
    ]


def test_the_extracted_scale_is_positive_and_starts_near_one():
    loc, scale = NormalParamExtractor()(tensor([1.0, 2.0, -1e3, 0.0]))
    assert loc.tolist() == [1, 2] and scale[0] > 0 and scale[1].item() == pytest.approx(1)


@pytest.mark.parametrize("given_as", ["logits", "probs"])
def test_one_hot_samples_follow_their_probabilities(given_as):
    probs = tensor([0.2, 0.0, 0.8])
    ours = OneHotCategorical(**{given_as: 2 * probs if given_as == "probs" else probs.log() + 1})
    samples = ours.sample((4000,))
    assert samples.dtype == torch.int64 and (samples.sum(-1) == 1).all() and not samples[:, 1].any()
    assert_close(samples.float().mean(0), probs, atol=0.03, rtol=0)
    assert_close(ours.log_prob(samples).exp(), samples.float() @ probs)
    assert_close(ours.entropy(), distributions.Categorical(probs).entropy())
    assert ours.mode.tolist() == ours.deterministic_sample.tolist() == [0, 0, 1]


def test_a_one_hot_rsample_passes_its_gradient_to_the_probabilities():
    logits = torch.randn(3, requires_grad=True)
    sample = OneHotCategorical(logits).rsample()
    assert sorted(sample.tolist()) == [0, 0, 1]
    assert_close(*[torch.autograd.grad(x[0], logits) for x in (sample, logits.softmax(0))])


@given(allowed=st.lists(st.booleans(), min_size=1, max_size=6).filter(any), spread=st.sampled_from([1, 1e4]))
def test_a_masked_distribution_is_that_of_the_allowed_actions(allowed, spread):
    mask, logits = tensor(allowed), (spread * torch.randn(len(allowed))).requires_grad_()
    masked, reduced = MaskedCategorical(logits, mask=mask), distributions.Categorical(logits=logits[mask])
    actions = masked.sample((50,))
    assert mask[actions].all() and mask[masked.mode]
    ours = masked.entropy() + masked.log_prob(actions).mean()
    theirs = reduced.entropy() + reduced.log_prob(mask.cumsum(0)[actions] - 1).mean()
    assert_close([ours, *torch.autograd.grad(ours, logits)], [theirs, *torch.autograd.grad(theirs, logits)])


def test_indices_may_stand_for_a_mask():
    logits = torch.randn(2, 4)
    listed = MaskedCategorical(logits, indices=tensor([[3, 1], [2, 0]]), padding_value=0)
    assert listed.mask.int().tolist() == [[0, 1, 0, 1], [0, 0, 1, 0]]
    assert MaskedCategorical(logits, mask=listed.mask, neg_inf=-50.0).logits.isfinite().all()


def test_a_row_that_allows_nothing_scores_finite_and_cannot_be_sampled():
    masked = MaskedCategorical(torch.randn(2, 3), mask=tensor([[True, False, True], [False] * 3]))
    assert masked.entropy().isfinite().all() and masked.log_prob(tensor([0, 0])).isfinite().all()
    with pytest.raises(RuntimeError, match="allows no action"):
        masked.sample()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: TanhNormal(x, x, low=1, high=0), "low < high"),
        (lambda x: TanhNormal(x, x, high=tensor([1.0, math.inf])), "finite bounds"),
        (lambda x: TanhNormal(x, x, event_dims=2), "event dimensions"),
        (lambda x: OneHotCategorical(x, x), "one of logits and probs"),
        (lambda x: OneHotCategorical(x).log_prob(tensor([1])), "one-hot action"),
        (lambda x: MaskedCategorical(x), "one of mask and indices"),
        (lambda x: MaskedCategorical(x, mask=tensor([True])), "does not fit"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(torch.ones(2))


@pytest.mark.parametrize(
    ("loc", "scale"), [(0.3, 0.5), (1.5, 1.0), (-7.0, 0.1), (40.0, 0.3), (0.0, 1e3), (1.0, 0.01)]
)
def test_a_truncated_normal_equals_its_integrals_however_far_its_centre(loc, scale):
    grid = torch.linspace(-1, 1, 200_001, dtype=torch.float64)
    wide = tensor([loc, scale], dtype=torch.float64, requires_grad=True)
    exponent = -(((grid - wide[0]) / wide[1]) ** 2) / 2
    exponent = exponent - exponent.max().detach()
    log_density = exponent - torch.trapezoid(exponent.exp(), grid).log()
    mean = torch.trapezoid(log_density.exp() * grid, grid)
    entropy = -torch.trapezoid(log_density.exp() * log_density, grid)
    given = tensor([loc, scale], requires_grad=True)
    cut = TruncatedNormal(given[:1], given[1:])
    found = [cut.mean[0], cut.entropy(), *cut.log_prob(tensor([[-1.0], [0.0], [1.0]]))]
    assert_close(found, [mean, entropy, *log_density[::100_000]], check_dtype=False, rtol=1e-4, atol=1e-4)
    samples, deviation = cut.rsample((20_000,)), cut.variance.sqrt().item()
    assert cut.support.check(samples).all() and cut.log_prob(samples).isfinite().all()
    assert abs(samples.double().mean() - mean) < 0.03 * deviation
    assert samples.std().item() == pytest.approx(deviation, rel=0.05)
    slopes = [torch.autograd.grad(samples.mean(), given), torch.autograd.grad(mean, wide)]
    assert_close(*slopes, check_dtype=False, rtol=0.05, atol=1e-2 * deviation / scale)
