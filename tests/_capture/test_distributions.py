"""torch's distributions, with argument validation on, in a captured function."""

import pytest
import torch
from torch import distributions
from torch.testing import assert_close

from rollick import capture

FACTORIES = {
    "Normal": lambda x: distributions.Normal(x, 1.0),
    "Independent": lambda x: distributions.Independent(distributions.Normal(x, x), 1),
    "Categorical": lambda x: distributions.Categorical(logits=x),
    "OneHotCategorical": lambda x: distributions.OneHotCategorical(probs=x),
    "Bernoulli": lambda x: distributions.Bernoulli(x),
    "Beta": lambda x: distributions.Beta(x, x + 1),
    "Gamma": lambda x: distributions.Gamma(x, 2.0),
    "Uniform": lambda x: distributions.Uniform(x - 1, x + 1),
    "LogNormal": lambda x: distributions.LogNormal(x, x),
}


@pytest.mark.parametrize("name", FACTORIES)
def test_log_prob_and_entropy_match_eager(name):
    def evaluate(parameter, value):
        distribution = FACTORIES[name](parameter)
        return distribution.log_prob(value), distribution.entropy()

    captured = capture(evaluate, strict=True)
    for _ in range(3):
        parameter = 0.1 + 0.8 * torch.rand(4, 3)
        value = FACTORIES[name](parameter).sample()
        assert_close(captured(parameter, value), evaluate(parameter, value))


def test_replay_raises_for_invalid_parameter_and_invalid_value():
    captured = capture(lambda rate, value: distributions.Exponential(rate).log_prob(value), strict=True)
    ones = torch.ones(2)
    for _ in range(2):
        captured(ones, ones.clone())
    with pytest.raises(ValueError, match="rate given to a Exponential"):
        captured(-ones, ones)
    with pytest.raises(ValueError, match="value given to a Exponential"):
        captured(ones, -ones)
