"""A second device, "sim", whose tensors lie in host memory and which refuses what a GPU refuses.

It refuses operations that mix devices and generators of the CPU, has a random stream of its own, and counts
copies and waits. With ``float64=False`` it refuses that dtype, as Apple's MPS does.

A device cannot be unregistered, so a test hands its work to a new process::

    def train_there(algorithm):                  # at the top level of the test's module
        with simulated_device.counting() as counts:
            ...                                  # use device="sim"
        assert counts["waits"] == 0

    def test_training():
        simulated_device.run(train_there, "ppo", float64=False)
"""

import collections
import contextlib
import os
import subprocess
import sys
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten

generator = torch.Generator()
"""The device's own random stream."""

_counts = collections.Counter()
_has_float64 = True
_libraries = []  # a library's kernels go when it does

_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_INDEXING = {"aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_"}
# The places at which CUDA takes a number that is on the host, where that is not every place.
_SCALAR_PLACES = {"aten::addcmul": {2}, "aten::addcdiv": set(), "aten::lerp": {2}, "aten::cat": set()}
_WAITING = {"aten::_local_scalar_dense", "aten::nonzero", "aten::equal", "aten::masked_select"}


def run(function, *args, float64=True):
    """Call a module's ``function`` with plain ``args`` in a new process that has the device. Raise if it fails."""
    root = Path(__file__).parents[1]
    path = Path(function.__code__.co_filename).relative_to(root)
    code = (
        f"from tests import simulated_device; simulated_device.install({float64=}); "
        f"from {'.'.join(path.with_suffix('').parts)} import {function.__name__}; {function.__name__}(*{args!r})"
    )
    paths = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
    subprocess.run([sys.executable, "-c", code], env={**os.environ, "PYTHONPATH": paths}, check=True)


def install(float64=True):
    """Register the device in this process. A second call changes only whether it has float64."""
    global _has_float64
    _has_float64 = float64
    if _libraries:
        return
    _setup_privateuseone_for_python_backend("sim", _Backend())
    torch.autograd.set_multithreading_enabled(False)
    Tensor.__deepcopy__ = _deep_copy
    kernels, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([kernels, fallback])
    fallback.fallback(_compute, "PrivateUse1")
    kernels.impl("_copy_from", _copy, "PrivateUse1")
    for view in (
        aten.as_strided.default,
        aten.view.default,
        aten._reshape_alias.default,
        aten.unfold.default,
    ):
        kernels.impl(view, lambda *args, view=view: view.redispatch(_CPU_KERNEL, *args), "PrivateUse1")
    # For a device that it does not know, torch calls these, which have no CPU kernel to fall back on.
    kernels.impl("convolution_overrideable", _convolution, "PrivateUse1")
    kernels.impl("convolution_backward_overrideable", _convolution_backward, "PrivateUse1")
    kernels.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
    kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")


@contextlib.contextmanager
def counting():
    """Give a counter that, after the block, holds its ``"waits"``, ``"to host"`` and ``"to device"``.

    A wait is an operation whose result the host needs at once, such as ``item``. A copy to the host waits too,
    unless it is also among the ``"non-blocking to host"``.
    """
    before, counts = _counts.copy(), collections.Counter()
    yield counts
    counts.update(_counts - before)


class _Backend(_DummyBackendModule):
    """What ``torch.sim`` is, as ``torch.cuda`` is for CUDA."""

    def manual_seed_all(self, seed):
        generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return generator.get_state()

    def set_rng_state(self, state, device=None):
        generator.set_state(state)

    def synchronize(self, device=None):
        pass

    def device(self, device):
        return contextlib.nullcontext()

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


def tree_map(function, value):
    """Torch's own takes four fifths of a test's time."""
    if isinstance(value, (tuple, list)):
        return (list if isinstance(value, list) else tuple)([tree_map(function, item) for item in value])
    if isinstance(value, dict):
        return {key: tree_map(function, item) for key, item in value.items()}
    return function(value)


def tree_leaves(value):
    leaves = []
    tree_map(leaves.append, value)
    return leaves


def _is_ours(value):
    return isinstance(value, Tensor) and value.device.type == "sim"


def _deep_copy(tensor, memo, usual=Tensor.__deepcopy__):
    """Torch's own way needs an allocator on the device."""
    return (
        tensor.detach().clone().requires_grad_(tensor.requires_grad)
        if _is_ours(tensor)
        else usual(tensor, memo)
    )


def _point_at(tensor, host):
    """Make the device's ``tensor`` a view of the memory of ``host``."""
    if host.dtype is torch.float64 and not _has_float64:
        raise TypeError("This device has no float64.")
    memory = host.untyped_storage()
    device = torch.device("sim", 0)
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device, memory.nbytes())
    storage.host = memory  # keeps the memory alive
    with torch._C._AutoDispatchBelowADInplaceOrView():
        aten.set_.source_Storage_storage_offset.redispatch(
            _CPU_KERNEL, tensor, storage, host.storage_offset(), host.shape, host.stride()
        )
    return tensor


def _on_host(tensor):
    memory = tensor.untyped_storage().host
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(
        memory, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _refuse_mixing(op, args, kwargs):
    name = op._schema.name
    operands = (args[0], args[2:]) if name in _INDEXING else (args, kwargs)  # indices may be on the host
    on_host = [value for value in tree_leaves(operands) if isinstance(value, Tensor) and not _is_ours(value)]
    writes_to_host = (
        op._schema.is_mutable and name.endswith("_") and any(value is args[0] for value in on_host)
    )
    allowed = [args[place] for place in _SCALAR_PLACES.get(name.rstrip("_"), ())]
    is_misplaced = name.rstrip("_") in _SCALAR_PLACES and {*map(id, on_host)} - {*map(id, allowed)}
    if writes_to_host or is_misplaced or any(value.ndim for value in on_host):
        raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found sim:0 and cpu.")
    if any(isinstance(value, torch.Generator) for value in tree_leaves((args, kwargs))):
        raise RuntimeError(f"{name}: expected a 'sim' device type for generator but found 'cpu'.")


def _compute(op, *args, **kwargs):
    """Run the CPU's kernel on views of the same memory."""
    _refuse_mixing(op, args, kwargs)
    _counts["waits"] += op._schema.name in _WAITING
    originals = {}

    def down(value):
        if _is_ours(value):
            host = _on_host(value)
            originals[id(host)] = value, host
            return host
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def up(value):
        if not isinstance(value, Tensor):
            return value
        if id(value) not in originals:
            return _point_at(torch._C._acc.create_empty_tensor((0,), value.dtype), value)
        tensor = originals[id(value)][0]  # written in place, and perhaps resized
        return tensor if tensor.shape == value.shape else _point_at(tensor, value)

    args, kwargs = tree_map(down, (args, kwargs))
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return tree_map(up, op(*args, **kwargs))
    with torch.random.fork_rng(devices=[], device_type="cpu"):
        torch.set_rng_state(generator.get_state())
        result = op(*args, **kwargs)
        generator.set_state(torch.get_rng_state())
    return tree_map(up, result)


def _copy(source, target, non_blocking=False):
    if _is_ours(source) != _is_ours(target):
        _counts["to host" if _is_ours(source) else "to device"] += 1
        _counts["non-blocking to host"] += _is_ours(source) and non_blocking
    host_target, host_source = (_on_host(value) if _is_ours(value) else value for value in (target, source))
    host_target.copy_(host_source)
    return target


def _convolution(*args):
    return _compute(aten.convolution.default, *args)


def _convolution_backward(gradient, features, weight, *options):
    return _compute(aten.convolution_backward.default, gradient, features, weight, [len(weight)], *options)


def _with_biases(input_gates, hidden_gates, input_bias, hidden_bias):
    if input_bias is None:
        return input_gates, hidden_gates
    return input_gates + input_bias, hidden_gates + hidden_bias


def _gru_cell(input_gates, hidden_gates, state, input_bias=None, hidden_bias=None):
    gates = _with_biases(input_gates, hidden_gates, input_bias, hidden_bias)
    (reset, update, new), (hidden_reset, hidden_update, hidden_new) = (part.chunk(3, 1) for part in gates)
    new = (new + (reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (update + hidden_update).sigmoid() * (state - new), state.new_empty(0)


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    take, keep, new, show = sum(_with_biases(input_gates, hidden_gates, input_bias, hidden_bias)).chunk(4, 1)
    cell = keep.sigmoid() * cell + take.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, cell.new_empty(0)
