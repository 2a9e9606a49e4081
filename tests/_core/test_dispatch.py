"""What `capture` relies on in torch's private names. The tape's memory safety rests on the first."""

import torch

from rollick._core.compat.dispatch import bind, dict_version, layout_guard, schema_of, was_written

aten = torch.ops.aten


def test_the_layout_guard_sees_every_difference_but_the_values():
    x = torch.zeros(3, 3)
    fits = layout_guard([x])
    assert fits(torch.ones(4, 3)[1:])
    others = [x.t(), x[:2], x[None], x.double(), x.to("meta"), x.to_sparse(), x._neg_view(), None]
    assert not any(map(fits, [*others, x.clone().requires_grad_(), torch.nn.Parameter(x, False)]))


def test_a_dict_has_a_new_version_after_each_change():
    table = {"a": 1}
    before = dict_version(table)
    assert dict_version(table) == before
    table["a"] = 2
    assert dict_version(table) != before


def test_a_write_through_a_view_is_seen():
    x = torch.empty(0).set_(torch.zeros(3).untyped_storage(), 0, (3,), (1,))
    assert not was_written(x)
    x[0] = 1
    assert was_written(x)


def test_schemas_tell_what_an_operator_does():
    assert schema_of(aten.add_.Tensor).written == ("self",)
    assert schema_of(aten.native_batch_norm.default).written == ("running_mean", "running_var")
    assert schema_of(aten.rand.default).is_random
    assert schema_of(aten.t_.default).changes_layout
    assert schema_of(aten.nonzero.default).shape_depends_on_data
    assert bind(aten.add.Tensor, {"self": torch.ones(()), "other": 2, "alpha": 3})() == 7
