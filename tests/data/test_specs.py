import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from rollick.data import (
    Binary,
    Bounded,
    Categorical,
    CategoricalBox,
    Composite,
    ContinuousBox,
    MultiCategorical,
    MultiOneHot,
    NonTensor,
    OneHot,
    Unbounded,
    UnboundedContinuous,
    UnboundedDiscrete,
)
from rollick.envs import SpecError

INF = float("inf")
LEAVES = [
    Bounded(-1, 2, (3,)),
    Bounded(torch.tensor([0.0, -5.0]), torch.tensor([1.0, -4.0]), dtype=torch.float64),
    Bounded(0, INF, (2,)),
    Bounded(-INF, 0, (2,)),
    Bounded(-INF, INF, (2,)),
    Bounded(-3e38, 3e38, (2,)),
    Bounded(0, 255, (2, 2), dtype=torch.uint8),
    Bounded(0, 2**63 - 1, (1,), dtype=torch.int64),
    Bounded(3, 3, (1,)),
    Unbounded((2,)),
    Unbounded((2,), dtype=torch.int32),
    Categorical(4),
    Categorical(2, (1,), dtype=torch.bool),
    Categorical(4, mask=torch.tensor([False, True, False, True])),
    Binary(3),
    OneHot(3),
    OneHot(3, mask=torch.tensor([True, False, True])),
    MultiCategorical([2, 5]),
    MultiCategorical([2, 3], mask=torch.tensor([False, True, True, False, True])),
    MultiOneHot([2, 3]),
    MultiOneHot([2, 3], mask=torch.tensor([False, True, True, False, True])),
]
leaves = st.sampled_from(LEAVES)
shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)


def nested():
    agents = Composite(action=Categorical(3, (2, 4)), shape=(2, 4))
    return Composite(position=Bounded(-1, 1, (2, 3)), agents=agents, shape=(2,))


@pytest.mark.parametrize("spec", LEAVES, ids=repr)
@given(shape=shapes)
def test_draws_are_finite_and_in_the_domain(spec, shape):
    value = spec.rand(shape)
    assert (value.shape, value.dtype) == ((*shape, *spec.shape), spec.dtype)
    assert value.double().isfinite().all()
    assert spec.is_in(value)
    assert torch.equal(spec.project(value), value)
    assert spec.zero(shape).shape == value.shape


@pytest.mark.parametrize("spec", LEAVES, ids=repr)
@given(scale=st.sampled_from([0.5, 10.0, 1e6]))
def test_projection_lands_in_the_domain_and_leaves_its_input(spec, scale):
    wild = torch.randn(5, *spec.shape) * scale
    before = wild.clone()
    assert spec.is_in(spec.project(wild))
    assert torch.equal(wild, before)


@pytest.mark.parametrize("spec", LEAVES, ids=repr)
@given(batch=shapes)
def test_indexing_undoes_expanding(spec, batch):
    expanded = spec.expand(*batch, *spec.shape) if batch else spec.clone()
    assert expanded.is_in(expanded.rand())
    assert expanded[(0,) * len(batch)] == spec


@pytest.mark.parametrize("spec", [*LEAVES, nested()], ids=lambda spec: type(spec).__name__)
def test_copies_are_equal(spec):
    assert spec.clone() == copy.deepcopy(spec) == pickle.loads(pickle.dumps(spec)) == spec.to("cpu") == spec
    assert sum(spec == other for other in LEAVES) <= 1


@pytest.mark.parametrize("spec", LEAVES, ids=repr)
def test_encode_undoes_to_numpy(spec):
    value = spec.rand()
    assert torch.equal(spec.encode(spec.to_numpy(value)), value)


def test_every_whole_number_is_drawn_equally_often():
    for spec in (Bounded(2, 5, (), dtype=torch.int64), Categorical(4), MultiCategorical([4])):
        _, counts = spec.rand(8000).unique(return_counts=True)
        assert len(counts) == 4
        assert (counts - 2000).abs().max() < 150


def test_is_in_checks_dtype_shape_and_range():
    spec = Bounded(-1, 1, (2,))
    assert spec.is_in(torch.zeros(7, 2))
    for wrong in (torch.zeros(3), torch.zeros(2).double(), torch.full((2,), 2.0), torch.full((2,), np.nan)):
        assert not spec.is_in(wrong)


def test_a_clone_has_its_own_bounds_and_mask():
    bounded, choice = Bounded(-1, 1, (2,)), Categorical(3)
    bounded.clone().space.low.fill_(0)
    choice.clone().update_mask(torch.tensor([True, False, False]))
    assert bounded.space.low.tolist() == [-1, -1]
    assert choice.mask is None


def test_a_mask_for_each_row():
    spec = Categorical(3, (2,))
    spec.update_mask(torch.tensor([[True, False, False], [False, False, True]]))
    assert spec.rand(20).unique(dim=0).tolist() == [[0, 2]]
    spec.update_mask(torch.zeros(2, 3, dtype=torch.bool))
    with pytest.raises(ValueError, match="every option"):
        spec.rand()


def test_composite_values_follow_the_groups():
    spec = nested()
    value = spec.rand((5,))
    assert value.batch_size == (5, 2)
    assert value["agents"].batch_size == (5, 2, 4)
    assert spec.is_in(value)
    assert not spec.is_in(value.exclude("position"))
    assert spec[0]["agents", "action"].shape == (4,)
    assert spec.expand(7, 2)["agents"].shape == (7, 2, 4)
    wild = value.clone().set("position", torch.full((5, 2, 3), 9.0))
    assert spec.project(wild)["position"].max() == 1


def test_composite_keys():
    spec = nested()
    spec["deep", "er"] = Unbounded((2, 1))
    assert spec.keys(True, True) == ["position", ("agents", "action"), ("deep", "er")]
    assert spec.select(("agents", "action")).keys() == ["agents"]
    assert spec.exclude("agents", ("deep", "er")).keys() == ["position"]
    assert ("agents", ("action",)) in spec


def test_python_objects():
    spec = Composite(text=NonTensor(example_data="hi"), number=Unbounded(1))
    assert spec.zero()["text"] == "hi"
    assert spec.is_in(TensorDict(text="other", number=torch.ones(1)))


def test_specs_print_briefly():
    assert repr(Bounded(-1, 1, (100,))) == "Bounded(low=-1.0, high=1.0, shape=(100,), dtype=torch.float32)"
    assert "        action=Categorical(n=3, shape=(2, 4), dtype=torch.int64)," in repr(nested()).splitlines()


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: Bounded(1, 0, (1,)), ValueError, "low <= high"),
        (lambda: Bounded(0, 1), RuntimeError, "needs a shape"),
        (lambda: Bounded([0, 0], [1, 1], (3,)), RuntimeError, "do not fit"),
        (lambda: Categorical(0), ValueError, "at least 1"),
        (lambda: OneHot(3, (2,)), ValueError, "must end in 3"),
        (lambda: OneHot(3).encode(3), ValueError, "0 to 2"),
        (lambda: Unbounded(2).expand(3), ValueError, "whole new shape"),
        (lambda: Composite(a=Unbounded(3), shape=(2,)), ValueError, "'a'.*batch size"),
        (lambda: Composite(a=torch.ones(1)), TypeError, "holds specs"),
        (lambda: Composite(a=Unbounded(1)).set(("a", "b"), Unbounded(1)), SpecError, "leaf and the group"),
        (lambda: nested()["missing"], KeyError, "position"),
    ],
)
def test_bad_input_names_the_cause(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_a_composite_projects_its_entries_in_place_and_leaves_their_tensors():
    spec = Composite(a=Bounded(0, 1, (1,)), group=Composite(b=Bounded(0, 1, (1,))))
    outside = torch.tensor([3.0])
    values = TensorDict(a=outside, group=TensorDict(b=-outside))
    locked = values.clone().lock_()
    assert spec.project(values) is values
    assert (values["a"], values["group", "b"], outside) == (1, 0, 3)
    assert spec.project(locked)["group", "b"] == 0 and locked["a"] == 3


def test_a_key_is_among_the_keys_however_it_is_spelt():
    spec = Composite(a=Unbounded(1), group=Composite(b=Unbounded(1)))
    assert ("a",) in spec.keys() and ("group", ("b",)) in spec.keys(True)  # noqa: SIM118
    assert ("group",) not in spec.keys(True, True) and 3 not in spec.keys()  # noqa: SIM118


def test_a_new_shape_reaches_nested_groups_or_is_refused():
    leaf = Unbounded((2, 3, 1))
    spec = Composite(group=Composite(inner=Composite(a=leaf)), agents=Composite(a=leaf, shape=(2, 3)))
    spec.shape = (2,)
    assert spec.zero()["group", "inner"].batch_size == (2,) and spec["agents"].shape == (2, 3)
    with pytest.raises(ValueError, match="does not start with"):
        spec.shape = (5,)
    assert spec.shape == torch.Size([2])


@pytest.mark.parametrize(
    "dtype", [torch.int8, torch.int64, torch.uint16, torch.uint32, torch.uint64], ids=str
)
def test_whole_numbers_stay_between_bounds_with_fractions(dtype):
    spec = Bounded(0.5, 3.5, (200,), dtype=dtype)
    assert set(spec.rand().tolist()) == {1, 2, 3} and spec.is_in(spec.rand())
    assert set(spec.project(torch.arange(200).to(dtype)).tolist()) == {1, 2, 3}
    with pytest.raises(ValueError, match="lies between"):
        Bounded(0.2, 0.8, (1,), dtype=dtype)


@pytest.mark.parametrize("spec", [*LEAVES, nested()], ids=lambda spec: type(spec).__name__)
def test_unbinding_undoes_stacking(spec):
    stacked = torch.stack([spec, spec.clone(), spec])
    assert stacked == spec.expand(3, *spec.shape) and stacked.unbind() == (spec,) * 3


def test_stacked_specs_may_differ_only_in_their_bounds():
    rows = [Composite(a=Bounded(0, high, (3,)), shape=(3,)) for high in (1, 2)]
    assert torch.stack(rows, -1)["a"].high.tolist() == [[1, 2]] * 3
    for unlike in (
        [Categorical(2), Categorical(3)],
        [Unbounded(1), Unbounded(2)],
        [rows[0], Composite(shape=(3,))],
    ):
        with pytest.raises(ValueError, match="nothing but their bounds"):
            torch.stack(unlike)


@pytest.mark.parametrize(
    "spec", [leaf for leaf in LEAVES if type(leaf) in (Categorical, MultiCategorical)], ids=repr
)
def test_indices_and_one_hot_vectors_convert_both_ways(spec):
    hot, value = spec.to_one_hot_spec(), spec.rand(9)
    assert hot.is_in(spec.to_one_hot(value)) and hot.to_categorical_spec() == spec.to(torch.int64)
    assert torch.equal(hot.to_categorical(spec.to_one_hot(value)), value.long())


def test_the_names_for_kinds_of_spec_and_space():
    assert UnboundedContinuous(2) == Unbounded(2) and UnboundedDiscrete(2) == Unbounded(2, dtype=torch.int64)
    specs = [Unbounded(), Unbounded(dtype=torch.int8), Bounded(0, 1, (1,)), OneHot(2)]
    assert [isinstance(spec, UnboundedContinuous) for spec in specs] == [True, False, False, False]
    assert [isinstance(spec, UnboundedDiscrete) for spec in specs] == [False, True, False, False]
    assert [isinstance(spec.space, ContinuousBox) for spec in specs] == [True, True, True, False]
    assert isinstance(specs[-1].space, CategoricalBox)
