import itertools

import pytest
import torch

from rollick.data import Binary, Bounded, Categorical, MultiCategorical, MultiOneHot, OneHot, Unbounded
from rollick.training.agent.actions import Actions
from rollick.training.agent.factored import Factored, SplitByChoice
from rollick.training.agent.masks import ActionMask
from rollick.training.agent.specs import EnvSpecs
from rollick.training.envs.reading import specs_of
from rollick.training.runs.config import make_settings
from rollick.training.settings.revisions import Revision
from tests.envs.toy_envs import Counter

DISCRETE = [
    Categorical(3),
    Categorical(2, (2,)),
    OneHot(4),
    MultiCategorical([2, 3]),
    Binary(3),
    Bounded(-1, 1, (2,), dtype=torch.int64),
]
CONTINUOUS = [Bounded(2.0, 6.0, (2, 2), dtype=torch.float64), Bounded(0.0, 1.0, ())]


def actions_of(*parts):
    return Actions(EnvSpecs({}, {f"part{at}": part for at, part in enumerate(parts)}), Revision())


@pytest.mark.parametrize("parts", [*zip(DISCRETE + CONTINUOUS), DISCRETE, CONTINUOUS, CONTINUOUS + DISCRETE])
@pytest.mark.parametrize("joined", [False, True])
def test_the_agents_action_stands_for_the_envs(parts, joined):
    actions, given = actions_of(*parts), [part.rand((5, 4)) for part in parts]
    if joined and actions.kind == "discrete" and len(parts) == 1:
        actions.join_choices()
    assert actions.spec.is_in(actions.invert(given))
    torch.testing.assert_close(actions(actions.invert(given)), given, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("low", "high"), [(1e6, 2e6), (0, 1e7), (-3e8, -1), (1e12, 2e12), (-1e-9, 1e-9)])
def test_the_whole_range_is_reached(low, high):
    actions = actions_of(Bounded(low, high, (1,), dtype=torch.float64))
    assert actions.is_bounded
    (found,) = actions(torch.tensor([[-1.0], [0.0], [1.0]]))
    assert found.flatten().tolist() == pytest.approx([low, (low + high) / 2, high], rel=1e-9, abs=0)


@pytest.mark.parametrize(
    ("low", "high"), [(-1e10, 1e10), (-3.4e38, 3.4e38), (1e6, torch.inf), (-torch.inf, -5)]
)
def test_without_a_range_nearby_choices_give_different_actions(low, high):
    actions = actions_of(Bounded(low, high, (1,)))
    assert not actions.is_bounded
    (found,) = actions(torch.tensor([[-0.5], [0.5]]))
    assert found[0] < found[1] and found.abs().max() < 1e7


def test_only_one_choice_among_all_combinations_has_a_small_limit():
    actions = actions_of(MultiCategorical([100, 100, 100]))
    assert actions.options == [100, 100, 100]
    with pytest.raises(ValueError, match=r"1,000,000 combinations.*Use ppo"):
        actions.join_choices()
    with pytest.raises(ValueError, match="too many values"):
        actions_of(Unbounded((1,), dtype=torch.int64))


def test_factored_parts_equal_independent_distributions():
    outputs, mask = torch.randn(7, 2 + 3 + 1), torch.tensor([True, True, False, True, True]).expand(7, 5)
    distribution = Factored(*SplitByChoice([2, 3])(outputs, mask), torch.full((7, 1), 0.5))
    parts = [
        torch.distributions.Categorical(logits=outputs[:, :2]),
        torch.distributions.Categorical(logits=outputs[:, 2:5].masked_fill(~mask[:, 2:], -torch.inf)),
        torch.distributions.Normal(outputs[:, 5], 0.5),
    ]
    actions = distribution.sample((50,))
    assert set(actions[..., 1].flatten().tolist()) == {1, 2}
    expected = sum(part.log_prob(entry) for part, entry in zip(parts, actions.unbind(-1), strict=True))
    torch.testing.assert_close(distribution.log_prob(actions), expected)
    torch.testing.assert_close(distribution.entropy(), sum(part.entropy() for part in parts))
    torch.testing.assert_close(distribution.mode, torch.stack([part.mode.float() for part in parts], -1))


def test_a_mask_of_two_and_two_is_read_part_by_part_also_for_one_choice_among_all():
    specs = EnvSpecs({"action_mask": Binary(4)}, {"action": MultiCategorical([2, 2])})
    actions = Actions(specs, Revision())
    mask, flags = ActionMask(specs, actions, Revision()), torch.tensor([[0, 1, 1, 0]])
    assert mask([flags], actions).tolist() == [[False, True, True, False]]
    actions.join_choices()
    allowed = [
        pair
        for pair, flag in zip(itertools.product([0, 1], [0, 1]), mask([flags], actions)[0], strict=True)
        if flag
    ]
    assert allowed == [(1, 0)]


def test_each_part_has_its_own_mask_or_none():
    parts = {"move": Categorical(3), "speed": Bounded(0, 1, (1,)), "tool": Categorical(2)}
    specs = EnvSpecs({"seen": Unbounded((2,)), ("action_mask", "tool"): Binary(2)}, parts)
    actions = Actions(specs, Revision())
    found = ActionMask(specs, actions, Revision())([torch.zeros(1, 2), torch.tensor([[0, 1]])], actions)
    assert found.tolist() == [[True, True, True, False, True]]
    for key, size, message in [
        ("action_mask", 4, "has 4 entries.* 5 in a row"),
        (("action_mask", "tol"), 2, "no discrete part"),
    ]:
        with pytest.raises(ValueError, match=message):
            ActionMask(EnvSpecs({key: Binary(size)}, parts), actions, Revision())


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_several_one_hot_choices_are_refused_by_name(dtype):
    env = Counter(3)
    env.action_spec = MultiOneHot([2, 3], dtype=dtype)
    with pytest.raises(ValueError, match=r"is a MultiOneHot.*MultiCategorical\(\[2, 3\]\)"):
        specs_of(env, make_settings("ppo", "CartPole-v1"))
