"""A captured function is never silently wrong."""

import copy
import functools
import math
import pickle
import threading
import types
from typing import NamedTuple

import numpy as np
import psutil
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import rollick
from rollick._capture.captured import MOST_RECORDINGS
from rollick._core.batch import Batch
from rollick._core.compat.torch import is_tracing, require
from rollick.envs import ExplorationType, exploration_type, set_exploration_type

strict = functools.partial(rollick.capture, strict=True)
assert_equal = functools.partial(assert_close, rtol=0, atol=0)


def warmed(function, *args):
    """Return it after four calls, so that the next three are replays with no check."""
    captured = strict(function)
    for _ in range(4):
        captured(*args)
    return captured


def double(x):
    return 2 * x


class Pair(NamedTuple):
    first: object
    second: object


def test_python_runs_only_while_recording_which_is_at_doubling_intervals():
    runs = []
    captured = strict(lambda x: runs.append(is_tracing()) or x + 1)
    counts = []
    for _ in range(20):
        assert captured(torch.ones(2)).tolist() == [2, 2]
        counts.append(len(runs))
    assert [counts.index(count) + 1 for count in range(1, 6)] == [1, 2, 4, 8, 16]
    assert all(runs)


def test_containers_come_and_go_as_they_are():
    def function(data, batch, *, more):
        total = data["a"] + data["next", "b"] + batch["x"] + more[0].first + more[1]["k"]
        return {"sum": total, 1: [None, "text", 2.5, Pair(total, data.select("a"))]}, batch.plus(
            {"y": -total}
        )

    captured = strict(function)
    for _ in range(3):
        a, b, x, first, k = torch.randn(5, 4)
        data = TensorDict(a=a, next={"b": b}, batch_size=[4], names=["time"])
        args, more = (data, Batch({"x": x}, (4,))), [Pair(first, "unused"), {"k": k}]
        (table, batch), (expected, expected_batch) = captured(*args, more=more), function(*args, more=more)
        assert_equal((table["sum"], batch.values), (expected["sum"], expected_batch.values))
        assert table[1][:3] == [None, "text", 2.5]
        assert table[1][3].second["a"] is a
        assert (table[1][3].second.names, batch.size) == (["time"], (4,))


def test_results_belong_to_the_caller():
    total = torch.zeros(2)
    captured = strict(lambda x: (total.add_(x), x[:1]))
    results = [captured(torch.ones(2)) for _ in range(4)]
    results[2][0].zero_()
    assert [result[0][0].item() for result in results] == [1, 2, 0, 4]
    assert total.tolist() == [4, 4]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_one_tensor_may_be_returned_many_times(dtype):
    def function(x):
        y = x + 1
        return y, y, y.detach(), y.t(), y[0], x, x, x.detach()

    captured, items = strict(function), torch.arange(20, dtype=dtype).view(5, 2, 2)
    bound, expected = captured.on_arrays(items[0].numpy()), list(map(function, items))
    assert_equal(list(map(captured, items)), expected)
    assert_equal([tuple(map(torch.from_numpy, bound(x.numpy()))) for x in items], expected)
    stacked = tuple(map(torch.stack, zip(*expected, strict=True)))
    assert_equal(captured.for_each(items), stacked)
    assert_equal(strict(lambda x: function(x)[:5]).for_each(items), stacked[:5])  # in one native call


def test_one_tensor_may_be_the_gradient_of_many():
    weights = [torch.ones(3, requires_grad=True) for _ in range(2)]
    captured = strict(lambda x: torch.autograd.grad(((weights[0] + weights[1]) * x).sum(), weights))
    for x in torch.randn(3, 3):
        assert_equal(captured(x), (x, x))


@pytest.mark.parametrize("container", [dict, lambda x: TensorDict(x, [2]), lambda x: Batch(x, (2,))])
def test_what_it_writes_into_its_arguments_is_written(container):
    def function(data):
        data["td_error"] = data["x"].mul_(2) + 1
        del (data.values if isinstance(data, Batch) else data)["old"]
        return data

    captured = strict(function)
    for value in range(4):
        x = torch.full((2,), float(value))
        data = container({"x": x, "old": x + 1})
        assert captured(data) is data
        assert (x[0], data["td_error"][0], "old" in data) == (2 * value, 2 * value + 1, False)


def test_one_element_of_a_column_may_be_written_to():
    table = torch.zeros(1, 2)
    warmed(lambda: table[:, 1].add_(1))
    assert table.tolist() == [[0, 4]]


def test_an_argument_is_told_from_the_same_tensor_met_otherwise():
    shared = torch.ones(2)
    captured = warmed(lambda x, y: x + 10 * y + 100 * shared, shared, shared)
    assert captured(2 * shared, 3 * shared).tolist() == [132, 132]


def test_arguments_may_overlap_otherwise_than_when_recorded():
    captured = warmed(lambda x, y: x.add_(1) * y, torch.zeros(40), torch.zeros(40))
    x = torch.ones(41)
    assert captured(x[1:], x[:-1]).tolist() == [2] + [4] * 39


def test_recording_leaves_no_trace_and_draws_the_same_numbers():
    def run(record_afresh_at):
        torch.manual_seed(0)
        own, total, table = torch.Generator().manual_seed(1), torch.zeros(20), torch.zeros(50)

        def function():
            table[torch.randint(50, (3,))] += 1
            choice = torch.distributions.Categorical(logits=total).sample()
            return total.add_(torch.randn(20) * torch.rand(20, generator=own)).tanh() + choice

        called, results = function, []
        for call in range(6):
            called = strict(function) if call in record_afresh_at else called
            results.append(called())
        return results, table, torch.get_rng_state(), own.get_state()

    assert_equal(run([0]), run([0, 2, 3]))
    assert_close(run([0]), run([]))


def test_other_shapes_dtypes_strides_and_keys_get_their_own_recording():
    captured = strict(lambda data: {key: value.flatten() * 2 for key, value in data.items()})
    x = torch.arange(6.0).view(2, 3)
    for data in [
        {"a": x},
        {"b": x},
        {"a": x.t()},
        {"a": x.t().contiguous()},
        {"a": x.long()},
        {"a": x[:0]},
    ] * 2:
        assert_equal(captured(data), captured.function(data))


def test_shapes_that_keep_changing_run_plainly_past_a_limit():
    captured = rollick.capture(lambda x: x.shape[0])
    with pytest.warns(UserWarning, match="keep changing"):
        assert [captured(torch.zeros(size)) for size in range(50)] == list(range(50))
    assert len(captured._entries) == MOST_RECORDINGS


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.coefficient = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.Tanh()), 1.0

    def forward(self, x):
        return self.coefficient * self.layers(x)


EDITS = {
    "data": lambda net: setattr(net.layers[0].weight, "data", torch.randn(3, 3)),
    "transposed data": lambda net: setattr(net.layers[0].weight, "data", net.layers[0].weight.data.t()),
    "shared memory": lambda net: net.share_memory(),
    "weights in place": lambda net: net.load_state_dict(Scaled().state_dict()),
    "parameter": lambda net: setattr(net.layers[0], "bias", nn.Parameter(torch.ones(3))),
    "mode": lambda net: net.eval(),
    "coefficient": lambda net: setattr(net, "coefficient", 0.003),
    "layer": lambda net: net.layers.__setitem__(2, nn.ReLU()),
    "hook": lambda net: net.layers.register_forward_hook(lambda _, __, output: output + 1),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_to_a_module_takes_effect_at_once(edit):
    net, x = Scaled(), torch.randn(4, 3)
    function = torch.no_grad()(lambda x: net(x))
    captured, on_arrays = warmed(function, x), strict(function).on_arrays(x.numpy())
    assert on_arrays.is_current()
    EDITS[edit](net)
    assert on_arrays.is_current() == (edit == "weights in place")
    with torch.random.fork_rng():
        expected = function(x)
    assert_close(captured(x), expected)


SCALE = 1.0


def test_globals_variables_and_attributes_that_it_names_are_followed(monkeypatch):
    offset, options, config = 0.0, {"power": 1}, types.SimpleNamespace(table=torch.zeros(()))
    captured = warmed(lambda x: (SCALE * x + offset) ** options["power"] + config.table, torch.ones(()))
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert captured(torch.ones(())) == 2
    offset = 1.0
    assert captured(torch.ones(())) == 3
    options["power"] = 2
    assert captured(torch.ones(())) == 9
    config.table = torch.ones(())
    assert captured(torch.ones(())) == 10


def test_a_value_that_changes_with_no_effect_stops_costing_recordings():
    runs, net = [], nn.Tanh()
    captured = strict(lambda x: runs.append(None) or net(x))
    for net.steps in range(100):
        captured(torch.ones(()))
    assert len(runs) < 15


def test_ambient_switches_get_their_own_recording():
    captured = warmed(
        lambda x: x + (exploration_type() is ExplorationType.RANDOM) + 2 * torch.is_grad_enabled(),
        torch.zeros(()),
    )
    with set_exploration_type(ExplorationType.RANDOM), torch.inference_mode():
        assert captured(torch.zeros(())) == 1
    assert captured(torch.zeros(())) == 2


def test_inference_mode_is_recorded_like_any_other():
    net, total = nn.Linear(3, 2), torch.zeros(4)

    def function(x):
        choice = torch.distributions.Categorical(logits=net(x.float())).sample()
        return total.add_(net(x.float()).t().reshape(-1)) + F.one_hot(choice, 2).flatten()

    with torch.inference_mode():
        x = torch.randn(2, 3, dtype=torch.float64)
        captured = warmed(function, x)
        with torch.random.fork_rng():
            actual = captured(x)
        total.sub_(net(x.float()).t().reshape(-1))
        assert_close(actual, function(x))
    assert captured.report()[0].in_torch == ("exponential_",)


@pytest.mark.parametrize("use", [lambda x, n: x * n, lambda x, n: x + torch.tensor([n]), lambda x, n: (x, n)])
def test_a_frozen_value_that_cannot_be_watched_raises_at_the_next_check(use):
    values = [1.0]
    captured = warmed(lambda x: use(x, values[0]), torch.ones(2))
    values[0] = 2.0
    with pytest.raises(RuntimeError, match="no longer does what was recorded"):
        for _ in range(4):
            captured(torch.ones(2))
    assert_equal(captured(torch.ones(2)), use(torch.ones(2), 2.0))


def test_a_slow_loop_is_checked_by_the_clock_too(monkeypatch):
    values = [1.0]
    captured = warmed(lambda x: x * values[0], torch.ones(2))
    values[0] = 2.0
    monkeypatch.setattr("time.monotonic", lambda: math.inf)
    with pytest.raises(RuntimeError, match="no longer does"):
        captured(torch.ones(2))


def test_number_arguments_are_inputs():
    runs = []

    def function(x, rate, count):
        runs.append(None)
        rate *= 0.5
        return (
            x.clamp(1 - rate, 1.1) * count,
            (x.sum() * rate) / (count + 1),
            x.long() * rate,
            x * (count / 4),
        )

    captured, x = strict(function), torch.linspace(0, 2, 9)
    results = [captured(x, step / 7, step) for step in range(7)]
    assert len(runs) == 3
    assert_close(results, [function(x, step / 7, step) for step in range(7)])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x[:n],
        lambda x, n: x * math.exp(n),
        lambda x, n: x + 1 if n > 2 else x - 1,
        lambda x, n: sum(x[i] for i in range(n)),
        lambda x, n: x.add(x, alpha=n),
        lambda x, n: (torch.zeros(n, 2), n + 1, n**2),
        lambda x, n: x * n.bit_length(),
    ],
)
def test_a_number_that_python_looks_at_gets_a_recording_for_each_value(function):
    captured, x = strict(function), torch.arange(5.0)
    for n in 1, 1, 1, 1, 4, 1, 2:
        assert_close(captured(x, n), function(x, n))


class NumpyBackward(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, grad: torch.from_numpy(grad.numpy() * 2))


READS = {
    "item": lambda x: x * x.sum().item(),
    "branch": lambda x: x if x.sum() > 0 else -x,
    "tolist": lambda x: x * x.tolist()[0],
    "numpy": lambda x: torch.from_numpy(np.exp(x.numpy())),
    "asarray": lambda x: x * float(np.asarray(x)[0]),
    "list of tensors": lambda x: torch.tensor([x[0], x[1]]),
    "mask": lambda x: x[x > 0],
    "equal": lambda x: x + torch.equal(x, x.abs()),
    "backward": lambda x: torch.autograd.grad(NumpyBackward.apply(y := x.clone().requires_grad_()), y, x),
}


@pytest.mark.parametrize("name", READS)
def test_reading_a_value_runs_plainly_with_one_warning_that_names_the_line(name):
    runs, total = [], torch.zeros(())

    def function(data):
        runs.append(total.add_(1))
        data["y"] = READS[name](data["x"])

    captured = rollick.capture(function)
    with pytest.warns(UserWarning, match=r"test_captured\.py:\d+") as caught:
        for x in torch.randn(3, 4):
            captured(data := {"x": x})
            assert_equal(data["y"], READS[name](x))
    assert (len(caught), len(runs), total) == (1, 3, 3)
    assert "test_captured.py" in captured.report()[0].plain
    with pytest.raises(RuntimeError, match=r"cannot be captured: .*test_captured\.py:\d+"):
        strict(function)({"x": torch.ones(4)})
    assert total == 3


def test_what_a_replay_could_not_repeat_runs_plainly():
    net, state = nn.Linear(2, 2), types.SimpleNamespace(mean=torch.zeros(2))

    def rebinds(x):
        state.mean = state.mean + x

    x = torch.ones(2)
    for function, argument, reason in [
        (net, x, "needs a gradient"),
        (double, x.clone().requires_grad_(), "needs a gradient"),
        (double, np.ones(2), "ndarray"),
        (double, x.to("meta"), "device meta"),
        (double, x.to_sparse(), "sparse"),
        (rebinds, x, "replaces the tensor 'mean'"),
        (lambda x: torch.distributions.Normal(x, x), x, "returns a Normal"),
    ]:
        captured = rollick.capture(function)
        with pytest.warns(UserWarning, match=reason):
            results = [captured(argument) for _ in range(3)]
        assert all(result.requires_grad for result in results if "gradient" in reason)
    assert state.mean.tolist() == [3, 3]


def test_an_argument_that_is_reshaped_in_place_is_so_at_the_first_call_too():
    x = torch.arange(8.0)[2:].view(2, 3)
    with pytest.warns(UserWarning, match="changes the shape"):
        rollick.capture(lambda x: x.t_() + 1)(x)
    assert x.tolist() == [[2, 5], [3, 6], [4, 7]]


def test_a_python_counter_is_refused_only_if_it_decides_something():
    state, total = types.SimpleNamespace(calls=0, steps=0), torch.zeros(())

    def counts():
        state.calls += 1

    def decides():
        state.steps += 1
        if state.steps % 10 == 0:
            total.add_(1)

    strict(counts).repeat(20)
    with pytest.warns(UserWarning, match="changes the number 'steps'"):
        rollick.capture(decides).repeat(20)
    assert (state.calls, total) == (1, 2)


def test_state_that_is_made_on_first_use_is_no_obstacle():
    net, state = nn.LazyLinear(2), {}

    @torch.no_grad()
    def function(x):
        if "total" not in state:
            state["total"] = torch.zeros(2)
        return state["total"].add_(net(x)) + 0

    captured, x = strict(function), torch.ones(3)
    results = [captured(x) for _ in range(6)]
    assert_close(results, [count * net(x) for count in range(1, 7)])


def test_checks_are_repeated_by_every_replay():
    total = torch.zeros(())

    def function(scale, x, y):
        torch.distributions.Normal(0.0, scale, validate_args=True)  # torch.compile turns the default off
        torch._assert_async(x > 0, "x must be positive")
        require(y > 0, "y must be positive", FloatingPointError)
        total.add_(x)

    good, bad = torch.ones(()), -torch.ones(())
    captured = warmed(function, good, good, good)
    for _ in range(2):
        with pytest.raises(ValueError, match="scale"):
            captured(bad, good, good)
        with pytest.raises(RuntimeError, match="x must be positive"):
            captured(good, bad, good)
        with pytest.raises(FloatingPointError, match="y must be positive"):
            captured(good, good, bad)
    assert total == 4


def test_autograd_sees_what_a_replay_writes():
    outside, argument = torch.ones(2), torch.ones(2)
    captured = warmed(lambda x: (x.add_(1), outside.add_(1)), argument)
    stale = [(torch.ones(2, requires_grad=True) * each).sum() for each in (outside, argument)]
    captured(argument)
    for loss in stale:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_large_table_is_neither_copied_nor_read_whole():
    table = torch.empty(2**28)  # a gigabyte, of which no page is touched

    def function(index):
        table[index] = 1.0
        return table[index]

    before = psutil.Process().memory_info().rss
    assert warmed(function, torch.tensor([5, 2**27]))(torch.tensor([7, 9])).tolist() == [1, 1]
    assert psutil.Process().memory_info().rss - before < 2**28


@pytest.mark.parametrize("kind", ["whole", "with torch", "plain"])
@pytest.mark.filterwarnings("ignore:.*plain torch")
def test_for_each_equals_a_loop(kind):
    def run(loop):
        torch.manual_seed(0)
        total = torch.zeros(3)

        def function(item, weight, rate):
            x = {
                "whole": torch.clone,
                "with torch": lambda x: x.flip(0) + torch.rand(3),
                "plain": READS["item"],
            }[kind](item["x"])
            item["count"].add_(1)
            return {"total": total.lerp_(x * weight, rate) + 0, "rows": TensorDict(x=x, batch_size=[3])}

        captured, results = rollick.capture(function), []
        for count in 3, 1, 5:
            items, shared = (
                {"x": torch.randn(3, count).t(), "count": torch.arange(count)},
                (torch.randn(3), 1 / count),
            )
            if loop:
                each = [
                    function({key: value[i] for key, value in items.items()}, *shared) for i in range(count)
                ]
                result = {key: torch.stack([one[key] for one in each]) for key in each[0]}
            else:
                result = captured.for_each(items, *shared)
            assert result["rows"].batch_size == (count, 3)
            results.append((result["total"], result["rows"]["x"], items["count"]))
        assert len(captured.report()) == (not loop)
        return results

    assert_close(run(loop=False), run(loop=True))


def test_for_each_takes_a_batch_and_refuses_ragged_input():
    captured = strict(lambda batch: batch["x"].sum() + len(batch.size))
    assert captured.for_each(Batch({"x": torch.ones(2, 3)}, (2, 3))).tolist() == [4, 4]
    for bad in {"x": torch.ones(2), "y": torch.ones(3)}, torch.ones(()), torch.ones(0):
        with pytest.raises(ValueError, match=r"first dimensions are equal|at least one"):
            captured.for_each(bad)


def test_repeat_stacks_its_results():
    total = torch.zeros(())
    assert strict(lambda x: total.add_(x)).repeat(4, 2.0).tolist() == [2, 4, 6, 8]
    assert strict(lambda: None).repeat(2) is None


def test_on_arrays_calls_no_torch_and_returns_new_arrays():
    net, calls = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)), torch.zeros(())

    def policy(x, is_allowed):
        calls.add_(1)
        return net(x).argmax(-1), torch.where(is_allowed, net(x), 0.0), None

    inputs = [
        (np.float32(np.random.default_rng(seed).normal(size=(5, 3))), np.array([True, False]))
        for seed in range(3)
    ]
    bound = strict(policy).on_arrays(*inputs[0])
    assert (calls, bound.report().in_torch) == (0, ())
    results = [bound(*arrays) for arrays in inputs]
    assert all(bound.is_current() for _ in range(5)) and calls == 3
    for arrays, result in zip(inputs, results, strict=True):
        assert_close(
            result[:2], [each.detach().numpy() for each in policy(*map(torch.from_numpy, arrays))[:2]]
        )
    for bad in inputs[0][0][:1], np.float64(inputs[0][0]):
        with pytest.raises(ValueError, match="was bound to"):
            bound(bad, inputs[0][1])


@pytest.mark.filterwarnings("error")
def test_on_arrays_declines_quietly_and_changes_nothing():
    total, state = torch.zeros(2), torch.get_rng_state()
    captured = rollick.capture(lambda x: total.add_(torch.rand(2)).sum().item())
    assert captured.on_arrays(np.ones(2)) is None
    assert rollick.capture(double).on_arrays(np.array(["text"])) is None
    assert not total.any() and torch.equal(torch.get_rng_state(), state)


def test_the_report_tells_what_ran_where():
    captured = strict(lambda x: (x + 1).exp().flip(0).cumsum(0))
    assert "not called yet" in repr(captured)
    captured(torch.ones(3))
    (report,) = captured.report()
    assert (report.on_tape, report.in_torch, report.plain) == (2, ("flip", "cumsum"), None)
    assert "in torch: flip, cumsum" in repr(captured)


class Counter:
    def __init__(self):
        self.total = torch.zeros(())

    @rollick.capture(strict=True)
    def add(self, x):
        return self.total.add_(x)


def test_it_decorates_methods_and_can_be_copied_and_pickled():
    first = Counter()
    assert [first.add(1.0), Counter().add(5.0)] == [1, 5]
    assert [copy.deepcopy(first).add(1.0), pickle.loads(pickle.dumps(first)).add(2.0), first.add(3.0)] == [
        2,
        3,
        4,
    ]
    assert pickle.loads(pickle.dumps(warmed(double, torch.ones(()))))(torch.ones(())) == 2


def test_one_captured_function_may_call_another():
    inner = strict(double)
    assert warmed(lambda x: inner(x) + inner.for_each(x), torch.ones(2))(torch.full((2,), 2.0)).tolist() == [
        8,
        8,
    ]


def test_threads_may_each_have_their_own_or_share_one():
    shared, results = strict(lambda x: (x @ x).sum()), {}

    def work(number):
        total = torch.zeros(())
        own = strict(lambda x: total.add_(x))
        for _ in range(100):
            own(shared(torch.full((9, 9), float(number))))
        results[number] = total.item()

    threads = [threading.Thread(target=work, args=(number,)) for number in (1, 2)]
    for action in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            action(thread)
    assert results == {1: 72_900, 2: 291_600}
