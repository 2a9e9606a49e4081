"""Each of torch's private names still does what rollick relies on."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

from rollick._core.compat import torch as compat
from rollick.modules.distributions.discrete import Categorical
from tests.recording import Recording


def test_the_guards_see_each_way_of_recording_or_rewriting():
    def guards(value=None):
        seen.append((compat.is_tracing(), compat.may_use_numpy()))
        return value

    seen = []
    guards()
    with Recording():
        guards()
    with torch.autocast("cpu"):
        guards()
    with forward_ad.dual_level():
        guards()
    torch.vmap(guards)(torch.ones(2))
    assert seen == [(False, True), (True, False), *[(False, False)] * 3]


def test_require_raises_when_plain_and_is_an_operation_when_recorded():
    compat.require(torch.tensor(True), "fine")
    with pytest.raises(ValueError, match="broken"):
        compat.require(torch.tensor(False), "broken", ValueError)
    with Recording() as recording, pytest.raises(RuntimeError, match="broken"):
        compat.require(torch.tensor(False), "broken")
    assert recording.operations[-1] == "_assert_async"
    compat.require(torch.tensor(False, device="meta"), "no value to wait for")


def test_the_tables_are_the_modules_own():
    module = nn.Sequential(nn.BatchNorm1d(2))
    norm = compat.child_table(module)["0"]
    norm.register_buffer("scratch", torch.ones(1), persistent=False)
    compat.parameter_table(norm)["weight"] = compat.buffer_table(norm)["running_mean"] = other = torch.ones(2)
    assert module[0].weight is module[0].running_mean is other
    assert compat.is_saved(norm, "running_mean") and not compat.is_saved(norm, "scratch")


@pytest.mark.parametrize(
    "hook", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]
)
def test_every_kind_of_hook_is_seen(hook):
    layer = nn.Linear(2, 2)
    tables = compat.hook_tables(layer)
    assert not compat.is_hooked(layer) and compat.plain_weights(layer) == (layer.weight, layer.bias)
    getattr(layer, f"register_{hook}")(print)
    assert compat.is_hooked(layer) and any(tables)


def test_a_compiled_or_lazy_layer_has_to_be_called():
    layer = nn.LazyLinear(2)
    assert compat.plain_weights(layer) is None
    compat.size_lazy_module(layer, torch.ones(3))
    assert compat.plain_weights(layer)[0].shape == (2, 3)
    layer.compile(backend="eager")
    assert compat.is_hooked(layer)


def test_a_finished_categorical_serves_torchs_own_methods():
    logits = torch.randn(2, 3)
    ours, theirs = Categorical(logits=logits), torch.distributions.Categorical(logits=logits)
    assert (ours.batch_shape, ours.param_shape) == (theirs.batch_shape, theirs.param_shape)
    assert_close(ours.enumerate_support(), theirs.enumerate_support())


def test_lerp_all():
    targets = [torch.zeros(2), torch.ones(())]
    compat.lerp_all_(targets, (torch.ones(2), torch.zeros(())), 0.25)
    assert [target.tolist() for target in targets] == [[0.25, 0.25], 0.75]


@pytest.mark.skipif(not compat.HAS_ONEDNN_LINEAR, reason="This build of torch has no oneDNN.")
def test_onednn_linear_takes_tensors_with_gaps():
    features, weight, bias = torch.randn(4, 3), torch.randn(5, 6)[:, ::2], torch.randn(10)[::2]
    assert_close(compat.onednn_linear(features, weight, bias), nn.functional.linear(features, weight, bias))


def test_the_grad_mode_versions_and_global_hooks_are_torchs_own():
    with torch.enable_grad():
        compat.set_grad_mode(False)
        assert not torch.is_grad_enabled()
    tensor = torch.zeros(1)
    before = compat.version_of(tensor)
    assert compat.version_of(tensor.add_(1)) > before
    tables = compat.global_hooks()
    with nn.modules.module.register_module_forward_pre_hook(print):
        assert [len(table) for table in tables] == [1, 0]
