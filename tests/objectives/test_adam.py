import copy
import math

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from rollick import capture
from rollick.objectives import FlatAdam, group_optimizers
from tests import simulated_device

SHAPES = [(3, 4), (4,), (), (2, 3, 2, 2), (5, 1)]


def parameters(dtype=torch.float64, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape, generator=generator).to(device, dtype) for shape in SHAPES]
    tensors[3] = tensors[3].contiguous(memory_format=torch.channels_last)
    return [nn.Parameter(tensor) for tensor in tensors]


def give_gradients(*models, present=None):
    for index, alike in enumerate(zip(*models, strict=True)):
        grad = torch.randn_like(alike[0])
        for parameter in alike:
            parameter.grad = grad.to(parameter, copy=True) if present is None or present[index] else None


@settings(max_examples=12, phases=[Phase.generate])
@given(
    dtype=st.sampled_from([torch.float32, torch.float64]),
    max_grad_norm=st.sampled_from([None, 0.5, 100.0]),
    weight_decay=st.sampled_from([0.0, 0.1]),
    captured=st.booleans(),
    presence=st.lists(st.none() | st.lists(st.booleans(), min_size=5, max_size=5), min_size=3, max_size=6),
)
def test_equals_clipping_and_torch_adam(dtype, max_grad_norm, weight_decay, captured, presence):
    torch.manual_seed(0)
    ours, theirs = parameters(dtype), parameters(dtype)
    options = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": weight_decay}

    def groups(model):
        return [{"params": model[:3]}, {"params": model[3:], "lr": 0.03}]

    flat = FlatAdam(groups(ours), max_grad_norm=max_grad_norm, **options)
    plain = torch.optim.Adam(groups(theirs), **options)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9) for optimizer in (flat, plain)]
    step = capture(flat.step, strict=True) if captured else flat.step
    for present in presence:
        give_gradients(ours, theirs, present=present)
        norm = nn.utils.clip_grad_norm_(theirs, max_grad_norm or math.inf)
        step()
        for stepper in plain, *schedules:
            stepper.step()
        assert_close(ours, theirs, **dict.fromkeys(["atol", "rtol"], 100 * torch.finfo(dtype).eps))
        if norm > 0:
            assert flat.grad_norm == pytest.approx(norm.item(), rel=1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_mixed_dtypes_and_devices_share_one_norm(device):
    ours, theirs = [[*parameters(torch.float32, device), *parameters(torch.bfloat16)] for _ in range(2)]
    flat, plain = FlatAdam(ours, 0.1, eps=0.1, max_grad_norm=1.0), torch.optim.Adam(theirs, 0.1, eps=0.1)
    give_gradients(ours, theirs)
    nn.utils.clip_grad_norm_(theirs, 1.0)
    flat.step()
    plain.step()
    assert_close(ours, theirs, atol=1e-3, rtol=2e-2)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("captured", [False, True])
def test_a_gradient_that_is_not_finite_changes_nothing(bad, captured):
    model = parameters()
    optimizer = FlatAdam([{"params": model[:2], "weight_decay": 0.1}, {"params": model[2:]}])
    step = capture(optimizer.step, strict=True) if captured else optimizer.step
    for _ in range(2):
        give_gradients(model)
        step()
    before = copy.deepcopy(model), optimizer.state_dict()["state"]
    model[-1].grad[0] = bad
    for _ in range(2):  # a replay, and then a recording that is made as a check
        with pytest.raises(FloatingPointError, match="no weight was changed"):
            step()
    assert_close((model, optimizer.state_dict()["state"]), before, atol=0, rtol=0)


def step_on_a_device():
    ours, theirs = parameters(torch.float32, "sim"), parameters(torch.float32)
    options = {"lr": 0.1, "weight_decay": 0.1}
    flat, plain = FlatAdam(ours, max_grad_norm=0.5, **options), torch.optim.Adam(theirs, **options)
    for _ in range(3):
        give_gradients(theirs, ours)
        nn.utils.clip_grad_norm_(theirs, 0.5)
        plain.step()
        with simulated_device.counting() as counts:
            flat.step()
        assert counts["waits"] == 0
    for report in flat.step, flat.state_dict:
        ours[0].grad.fill_(math.nan)
        flat.step()
        with pytest.raises(FloatingPointError, match="at an earlier step"):
            report()
    assert_close([each.cpu() for each in ours], theirs)


def test_a_device_never_waits_and_reports_a_skipped_step_late():
    simulated_device.run(step_on_a_device, float64=False)


@pytest.mark.parametrize("captured", [False, True])
def test_clearing_the_state_starts_afresh_as_in_torch(captured):
    ours, theirs = parameters(), parameters()
    flat, plain = FlatAdam(ours, 0.1), torch.optim.Adam(theirs, 0.1)
    step = capture(flat.step, strict=True) if captured else flat.step
    for count in range(8):
        give_gradients(ours, theirs)
        for optimizer, model in (flat, ours), (plain, theirs):
            if count == 2:
                optimizer.state.clear()
            if count == 5:
                del optimizer.state[model[1]]
        step()
        plain.step()
        assert_close(ours, theirs)
    assert [state["step"] for _, state in sorted(flat.state_dict()["state"].items())] == [6, 3, 6, 6, 6]


def test_a_device_step_reads_no_value_on_the_host():
    model = parameters(torch.float32, "meta")
    optimizer = FlatAdam(model, max_grad_norm=1.0, weight_decay=0.1)
    give_gradients(model)
    optimizer.step()
    assert optimizer.grad_norm.is_meta


def test_resuming_is_exact_and_the_saved_state_is_a_copy():
    model = parameters(torch.float32)
    optimizer = FlatAdam(model, 0.1, max_grad_norm=0.5)
    for present in [1, 0, 1, 1, 0], [1, 1, 1, 1, 0]:
        give_gradients(model, present=present)
        optimizer.step()
    saved = optimizer.state_dict()
    untouched = copy.deepcopy(saved)
    loaded_model = copy.deepcopy(model)
    loaded = FlatAdam(loaded_model, 7.0, max_grad_norm=0.5)
    loaded.load_state_dict(saved)
    copied_model, copied = copy.deepcopy((model, optimizer))
    for _ in range(3):
        give_gradients(model, loaded_model, copied_model)
        for each in optimizer, loaded, copied:
            each.step()
    assert_close([loaded_model, copied_model], [model, model], atol=0, rtol=0)
    assert_close(saved, untouched, atol=0, rtol=0)


@pytest.mark.parametrize("kinds", [(FlatAdam, torch.optim.Adam), (torch.optim.Adam, FlatAdam)])
def test_state_moves_to_and_from_torch_adam(kinds):
    model = parameters()
    first = kinds[0](model, 0.1)
    give_gradients(model)
    first.step()
    other = copy.deepcopy(model)
    second = kinds[1](other)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    give_gradients(model, other)
    first.step()
    second.step()
    assert_close(other, model)


def test_parameters_keep_their_memory_and_autograd_sees_the_change():
    weight = nn.Parameter(torch.ones(3))
    view, stale = weight.detach()[:1], weight.square().sum()
    optimizer = FlatAdam([weight], lr=0.5)
    calls = []
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
    assert optimizer.step(lambda: weight.sum().backward() or 7) == 7
    assert view.item() == pytest.approx(0.5)
    assert calls == ["hook"]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    optimizer.zero_grad()
    assert weight.grad is None


def test_a_step_runs_inside_a_compiled_function():
    weight = nn.Parameter(torch.ones(3))
    optimizer = FlatAdam([weight], lr=0.25)
    weight.grad = torch.ones(3)
    update = torch.compile(lambda: optimizer.step(), backend="eager")
    update()
    update()
    assert_close(weight.detach(), torch.full((3,), 0.5))


@pytest.mark.parametrize(
    "options", [{"lr": -1}, {"lr": math.nan}, {"betas": (0.9, 1.0)}, {"eps": -1}, {"max_grad_norm": 0}]
)
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        FlatAdam(parameters(), **options)


def test_a_state_that_does_not_fit_is_refused():
    model = parameters()
    optimizer = FlatAdam(model)
    give_gradients(model)
    optimizer.step()
    with pytest.raises(ValueError, match="was saved with"):
        FlatAdam(model[::-1]).load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match="amsgrad"):
        optimizer.load_state_dict(torch.optim.Adam(model, amsgrad=True).state_dict())


@pytest.mark.parametrize("kind", [FlatAdam, torch.optim.Adam])
def test_grouped_optimisers_go_on_as_the_separate_ones_would(kind):
    results = []
    for joins in False, True:
        weights = [torch.nn.Parameter(torch.arange(3.0) + shift) for shift in (1, 2)]
        optimizers = given = [kind(weights[:1], lr=0.1), kind(weights[1:], lr=0.3, betas=(0.5, 0.6))]
        for step in range(4):
            if joins and step == 2:
                optimizers = [group_optimizers(*given, None)]
            given[0].param_groups[0]["lr"] /= 2
            (weights[0] * weights[1]).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        results.append(weights)
    torch.testing.assert_close(*results)


def test_optimisers_that_one_cannot_stand_for_are_not_grouped():
    first, second = [[torch.nn.Parameter(torch.ones(1))] for _ in range(2)]
    with pytest.raises(ValueError, match="one class"):
        group_optimizers(FlatAdam(first), torch.optim.Adam(second))
    with pytest.raises(ValueError, match="max_grad_norm"):
        group_optimizers(FlatAdam(first, max_grad_norm=1.0), FlatAdam(second))
