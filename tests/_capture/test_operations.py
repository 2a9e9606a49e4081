"""Seeded random programs, made of every operation that has a rule, equal torch and stay in their own memory."""

import contextlib
import math
import os
import random
import warnings

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from rollick import capture
from rollick._capture import adam_, lower, tape
from rollick._capture.rules import RULES
from rollick._capture.rules.formulas import FOR_ANY_DTYPE, FOR_FLOATS

aten = torch.ops.aten
FLOATS = [torch.float32, torch.float32, torch.float64]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0]
MARGIN = 64


class Inputs:
    """Draws tensors of any layout, each in the middle of a block whose rest must never change."""

    def __init__(self, seed, specials=SPECIAL):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.choice = self.random.choice
        self.has_specials, self.specials = seed % 2, specials
        self.shape = self.new_shape()

    def new_shape(self, rank=None):
        rank = self.choice([0, 1, 1, 2, 2, 2, 3]) if rank is None else rank
        sizes = [1, 2, 3, 5, 8, 17, 37] + [0] * (self.random.random() < 0.2)
        return [self.choice(sizes[: None if dim else 4]) for dim in range(rank)][::-1]

    def dim(self, shape):
        return self.random.randrange(-len(shape), len(shape)) if shape else 0

    def dims(self, shape):
        return self.random.sample(range(len(shape)), self.random.randint(min(1, len(shape)), len(shape)))

    def number(self):
        return self.choice([2, 1, 0.5, -1.5, 3, 0])

    def tensor(self, shape=None, dtypes=DTYPES, broadcast=False, low=-3, high=4):
        shape = list(self.shape if shape is None else shape)
        if broadcast:
            shape = [self.choice([size, size, 1]) for size in shape][self.choice([0, 0, 1]) :]
        strides, step = [0] * len(shape), self.choice([1, 1, 1, 2])
        for dim in self.random.sample(range(len(shape)), len(shape)):
            strides[dim], step = step, step * (max(shape[dim], 1) + self.choice([0, 0, 1]))
        dtype, size = self.choice(dtypes), step + 2 * MARGIN
        if dtype.is_floating_point:
            block = 2 * torch.randn(size, generator=self.generator, dtype=dtype)
            for _ in range(self.has_specials * (1 + step // 12)):
                block[MARGIN + self.random.randrange(step)] = self.choice(self.specials)
        else:
            block = torch.randint(low, max(high, low + 1), (size,), generator=self.generator).to(dtype)
        return block.as_strided(shape, strides, MARGIN)

    def floats(self, shape=None, count=1):
        dtypes = [self.choice(FLOATS)]
        return [self.tensor(shape, dtypes) for _ in range(count)]

    def index(self, shape, size, from_end=False):
        return self.tensor(shape, [torch.int64], low=-size * from_end, high=size)

    def other(self):
        return self.number() if self.random.random() < 0.3 else self.tensor(broadcast=True)


class Aliased(Inputs):
    """Draws the same tensor again wherever it would do."""

    first = None

    def tensor(self, shape=None, dtypes=DTYPES, **options):
        if shape is None and self.first is not None and self.first.dtype in dtypes:
            return self.first
        drawn = super().tensor(shape, dtypes, **options)
        self.first = drawn if shape is None else self.first
        return drawn


def from_schema(name):
    """Call an operator of the table with random arguments of the types that one of its overloads takes."""

    def case(draw):
        in_place = hasattr(aten, f"{name}_") and draw.random.random() < 0.3
        packet = getattr(aten, name + "_" * in_place)
        overloads = [getattr(packet, each) for each in packet.overloads()]
        operator = draw.choice([each for each in overloads if takes_tensors(each._schema)])
        dtypes = [draw.choice(FLOATS)] if "backward" in name or draw.random.random() < 0.5 else DTYPES
        dtypes = DTYPES[3:] if "bitwise" in name else dtypes
        values = []
        for each in operator._schema.arguments:
            if each.name == "condition":
                values.append(draw.tensor(dtypes=[torch.bool], broadcast=True))
            elif "Tensor" in str(each.type):
                values.append(draw.tensor(None, dtypes, broadcast=bool(values) and "sigmoid_b" not in name))
            elif "Optional" in str(each.type) and draw.random.random() < 0.4:
                values.append(None)
            else:
                values.append(False if str(each.type) == "bool" else draw.number())
        names = [each.name for each in operator._schema.arguments]
        constants = {x: value for x, value in zip(names, values, strict=True) if not torch.is_tensor(value)}
        tensors = {x: value for x, value in zip(names, values, strict=True) if x not in constants}
        if name == "log_sigmoid_backward":
            return lambda x, grad: operator(grad, x, aten.log_sigmoid_forward(x)[1]), draw.floats(count=2)
        return lambda *given: operator._op(**dict(zip(tensors, given, strict=True)), **constants), list(
            tensors.values()
        )

    return case


def takes_tensors(schema):
    types = {str(each.type) for each in schema.arguments}
    is_out = any(each.kwarg_only and each.alias_info for each in schema.arguments)
    known = {"Tensor", "number", "Optional[number]", "Optional[Tensor]", "Optional[float]", "bool"}
    return "Tensor" in types and types <= known and not is_out and str(schema.returns[0].type) == "Tensor"


def with_gradients(function):
    def differentiated(*tensors):
        leaves = [each.detach().requires_grad_() for each in tensors]
        result = function(*leaves)
        weights = torch.arange(result.numel()).view(result.shape).to(result).cos()
        return result.detach(), *torch.autograd.grad(result, leaves, weights)

    return differentiated


def reduction(function, dtypes=DTYPES, many=True):
    def case(draw):
        dim, keep = draw.dims(draw.shape) if many else draw.dim(draw.shape), draw.choice([True, False])
        if draw.random.random() < 0.25:
            return function, [draw.tensor(dtypes=dtypes)]
        return lambda x: function(x, dim=dim, keepdim=keep), [draw.tensor(dtypes=dtypes)]

    return case


def along_a_dim(function):
    def case(draw):
        dim = draw.dim(draw.shape)
        return with_gradients(lambda x: function(x, dim)), draw.floats()

    return case


def loss(function):
    def case(draw):
        kind = draw.choice(["none", "mean", "sum"])
        return with_gradients(lambda x, y: function(x, y, reduction=kind)), draw.floats(count=2)

    return case


def product(draw):
    m, k, n = (draw.choice([0, 1, 1, 2, 4, 7, 13, 16, 21, 33, 64, 300]) for _ in range(3))
    batch, dtypes = draw.choice([[], [], [1], [3]]), [draw.choice(FLOATS)]
    a, b = draw.tensor([*batch, m, k], dtypes), draw.tensor([*batch, k, n], dtypes)
    if draw.random.random() < 0.5:
        a, b = a.contiguous(), b.mT.contiguous().mT
    added = draw.tensor([*batch, m, n], dtypes, broadcast=True)
    factors = draw.choice([{}, {}, {"alpha": 0.5, "beta": 2}, {"beta": 0}])

    def products(a, b, added):
        if batch:
            return a.bmm(b), added.baddbmm(a, b, **factors).relu()
        return a @ b, added.addmm(a, b, **factors).relu(), a.mv(b.sum(1)), a.sum(1).addmv(a, b.sum(1))

    return products, [a, b, added]


def gather_and_scatter(draw):
    shape = draw.new_shape(draw.choice([1, 2, 3]))
    dim = draw.dim(shape)
    table = draw.tensor(shape)
    picked = [draw.choice([size, min(size, 1)]) for size in shape]
    index, rows = draw.index(picked, shape[dim]), draw.index([draw.choice([0, 1, 4])], shape[dim])

    def program(table, index, rows, source):
        chosen = table.index_select(dim, rows)
        copies = table.scatter(dim, index, 1), table.clone().zero_().index_copy_(dim, rows, chosen)
        sums = table.scatter_add(dim, index, source), table.index_add(dim, rows, chosen)
        return (
            table.gather(dim, index),
            chosen,
            *copies,
            *sums,
            table.scatter_(dim, index, table.gather(dim, index)),
        )

    return program, [table, index, rows, draw.tensor(shape, [table.dtype])]


def index_and_put(draw):
    shape, picked = draw.new_shape(3), draw.new_shape(draw.choice([1, 2]))
    dims = sorted(draw.dims(shape))
    indices = [draw.index(picked[draw.choice([0, -1]) :], shape[dim], from_end=True) for dim in dims]

    def program(table, *indices):
        given = [indices[dims.index(dim)] if dim in dims else None for dim in range(3)]
        chosen = aten.index(table, given)
        summed = aten.index_put(table, given, chosen, True)
        return (
            chosen,
            summed,
            aten._index_put_impl_(table.clone(), given, table.new_ones(())),
            aten.index_put_(table, given, chosen),
        )

    return program, [draw.tensor(shape), *indices]


def join(draw):
    dim = draw.dim(draw.shape)
    return lambda x, y: (torch.stack([x, y], dim), torch.cat([x, y, x], dim)), [draw.tensor(), draw.tensor()]


def factories(x, value):
    like = [
        torch.zeros_like(x),
        torch.ones_like(x),
        torch.full_like(x, 3),
        x.clone().fill_(value),
        x.clone().zero_(),
    ]
    new = [
        x.new_zeros(3),
        x.new_ones(2, 1),
        x.new_full((2,), 1),
        torch.zeros(2),
        torch.ones(()),
        torch.full((3,), 2.5),
    ]
    empty = [
        torch.empty(2),
        torch.empty_like(x),
        x.new_empty(2),
        x.new_empty_strided((2,), (2,)),
        torch.empty_strided((2,), (1,)),
    ]
    others = [
        torch.scalar_tensor(2),
        torch.arange(3, 20, 4),
        torch.tensor([1.0, 2.0]).add_(1),
        x.clone().copy_(value),
    ]
    return like, new, [each.fill_(1) for each in empty], others


def draws(x):
    weights = x.nan_to_num(1, 1, 1).abs().contiguous() + 0.1
    plain = torch.randn(3, 7), torch.rand(20), torch.randn_like(x), torch.rand_like(x), torch.randint(9, (4,))
    return *plain, torch.normal(x, weights), torch.multinomial(weights, 1), F.dropout(x)


def foreach(x, y, z):
    torch._foreach_lerp_([x, y], [z, z], 0.25)
    torch._foreach_add_([x, y], [z, z], alpha=2)
    torch._foreach_addcmul_([x], [y], [z], [0.5])
    torch._foreach_mul_([x, y], [2, 3])
    torch._foreach_copy_([z], [x])
    return torch._foreach_norm([x, y]), torch._foreach_div([x], [y]), torch._foreach_sub([z], 1)


def adam(weight, gradient, mean, square, rates):
    rates = rates.to(weight)
    adam_(weight, gradient, mean, square.abs_(), rates, rates.sum(), 0.1)


def layer_norm(draw):
    shape = [*draw.new_shape(2), draw.choice([5, 19])]
    normalized, dtypes = shape[draw.choice([1, 2]) :], [draw.choice(FLOATS)]
    weights = [draw.tensor(normalized, dtypes) for _ in range(draw.choice([0, 1, 2]))]
    return with_gradients(lambda x, *rest: F.layer_norm(x, normalized, *rest)), [
        draw.tensor(shape, dtypes),
        *weights,
    ]


def conversion(draw):
    dtype = draw.choice(DTYPES)
    return lambda x: (x.nan_to_num(0, 9, 9).abs() if x.is_floating_point() else x).to(dtype, copy=True), [
        draw.tensor()
    ]


CASES = {
    **{name: from_schema(name) for name in [*FOR_ANY_DTYPE, *FOR_FLOATS]},
    **{name: reduction(getattr(torch, name)) for name in ("sum", "amax", "amin", "all", "any")},
    **{
        name: reduction(getattr(torch, name), many=False)
        for name in ("prod", "max", "min", "argmax", "argmin")
    },
    **{
        name: reduction(getattr(torch, name), FLOATS)
        for name in ("mean", "var", "std", "var_mean", "std_mean", "logsumexp")
    },
    **{name: loss(getattr(F, name)) for name in ("mse_loss", "smooth_l1_loss", "huber_loss")},
    "softmax": along_a_dim(torch.softmax),
    "log_softmax": along_a_dim(torch.log_softmax),
    "slices": along_a_dim(lambda x, dim: x.movedim(dim, 0)[1::2].sum() + x.select(dim, -1)),
    "norms": lambda draw: (
        lambda x: [torch.linalg.vector_norm(x, order) for order in (1, 2, math.inf)],
        draw.floats(),
    ),
    "dot": lambda draw: (torch.dot, draw.floats(draw.new_shape(1), 2)),
    "is_true": lambda draw: (
        lambda x: (x._is_all_true(), x._is_any_true()),
        [draw.tensor(dtypes=[torch.bool])],
    ),
    "activations": lambda draw: (
        with_gradients(lambda x: F.elu(x) + F.elu_(x * 2, 0.5) + F.logsigmoid(x)),
        draw.floats(),
    ),
    "whole_division": lambda draw: (
        lambda x: (x % 3, x // 2),
        [draw.tensor(dtypes=DTYPES[3:5], low=-20, high=20)],
    ),
    "masked_fill": lambda draw: (
        lambda x, y: x.masked_fill(y > 0, 1),
        [draw.tensor(), draw.tensor(broadcast=True)],
    ),
    "embedding": lambda draw: (F.embedding, [draw.index(draw.shape, 5), *draw.floats([5, 11])]),
    "factories": lambda draw: (factories, [draw.tensor(), draw.tensor([], DTYPES[3:])]),
    "draws": lambda draw: (draws, draw.floats([3, 5])),
    "foreach": lambda draw: (foreach, draw.floats(count=3)),
    "adam": lambda draw: (adam, [*draw.floats(count=4), torch.rand(5)]),
    "conversion": conversion,
    "product": product,
    "gather_and_scatter": gather_and_scatter,
    "index_and_put": index_and_put,
    "join": join,
    "layer_norm": layer_norm,
    "roll": along_a_dim(lambda x, dim: x.roll(-3, dim) + x.roll(1)),
}
FEWER_SPECIALS = {
    # With an infinite input, the order of their sums decides between infinity and NaN.
    **{name: [math.nan, 0.0] for name in ("var_mean", "std_mean", "layer_norm")},
    # At NaN, torch's own result differs between the body of its loop and the tail.
    "hardtanh_backward": SPECIAL[1:],
}
SEEDS = int(os.environ.get("ROLLICK_TEST_SEEDS", "4"))
"""How many cases of each operation. Raise it after a change to the rules or the kernels."""


def copies_of(tensors):
    """Copy whole blocks, so that layouts, margins and aliasing carry over."""
    blocks = {}
    for each in tensors:
        blocks.setdefault(each.untyped_storage(), each.untyped_storage().clone())
    return [
        x.new_empty(0).set_(blocks[x.untyped_storage()], x.storage_offset(), x.shape, x.stride())
        for x in tensors
    ]


def blocks_of(tensors):
    return [each.new_empty(0).set_(each.untyped_storage()) for each in tensors]


@pytest.fixture(autouse=True)
def poisoned_arena(monkeypatch):
    """Fill the arena with NaN before each run, and see that nothing is written past its end."""
    margins = []

    def address(arena, size):
        if arena.storage.nbytes() < size + MARGIN:
            arena.storage.resize_(size + MARGIN)
        arena.storage.fill_(255)
        margins[:] = [(arena.storage, size)]
        return arena.storage.data_ptr()

    def run(self, original=tape.Tape.run):
        original(self)
        for storage, size in margins:
            assert torch.empty(0, dtype=torch.uint8).set_(storage)[size:].eq(255).all()

    monkeypatch.setattr(tape.Arena, "address", address)
    monkeypatch.setattr(tape.Tape, "run", run)


def compare(function, tensors, note):
    """Return False if torch itself refuses the program."""
    expected_inputs, inputs = copies_of(tensors), copies_of(tensors)
    with warnings.catch_warnings(action="ignore"):
        try:
            torch.manual_seed(0)
            expected, state = function(*expected_inputs), torch.get_rng_state()
        except (RuntimeError, IndexError, TypeError, NotImplementedError):
            return False
        torch.manual_seed(0)
        actual = capture(function, strict=True)(*inputs)
    layouts = [(tuple(each.shape), each.stride(), each.dtype) for each in tensors]
    options = {
        "equal_nan": True,
        "rtol": 2e-4,
        "atol": 2e-4,
        "msg": lambda text: f"{note} on {layouts}: {text}",
    }
    assert_close(actual, expected, **options)
    assert_close(blocks_of(inputs), blocks_of(expected_inputs), **options)
    assert torch.equal(torch.get_rng_state(), state)
    return True


@pytest.mark.parametrize("name", CASES)
def test_an_operation_equals_torch(name):
    wanted, seed = SEEDS * (4 if name in ("product", "index_and_put") else 1), 1000 * list(CASES).index(name)
    specials = FEWER_SPECIALS.get(name, SPECIAL)
    for seed in range(seed, seed + 30 * wanted):  # noqa: B020
        wanted -= compare(*CASES[name](Inputs(seed, specials)), f"seed {seed}")
        if not wanted:
            return
    pytest.fail("Torch refused nearly every case.")


@pytest.mark.parametrize("shape", [[0, 3], [1, 1], [3, 5]], ids=["empty", "single", "aliased"])
def test_every_operation_meets_the_edges_that_chance_may_miss(shape):
    compared = set()
    for name in sorted(CASES.keys() - {"adam"}):  # whose four tensors are always apart
        for seed in range(6):
            draw = (Aliased if shape == [3, 5] else Inputs)(seed, FEWER_SPECIALS.get(name, SPECIAL))
            draw.shape = shape
            function, tensors = CASES[name](draw)
            is_aliased = len(set(map(id, tensors))) < len(tensors)
            if (is_aliased or shape != [3, 5]) and compare(function, tensors, f"{name}, seed {seed}"):
                compared.add(name)
                break
    assert len(compared) > (30 if shape == [3, 5] else 0.9 * len(CASES))


def test_the_cases_reach_every_rule(monkeypatch):
    used = set()

    def watched(name):
        return lambda *args: (RULES[name](*args), used.add(name))

    monkeypatch.setattr(lower, "RULES", {name: watched(name) for name in RULES})
    monkeypatch.setattr(tape.Tape, "_stretch", lambda *_: lambda: None)  # lower, but compile nothing
    for name, case in CASES.items():
        for seed in range(12):
            function, tensors = case(Inputs(seed))
            if name not in used:
                with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
                    capture(function)(*tensors)
    assert set(RULES) - used == set()


def random_program(draw):
    """A chain of operations over a pool of values, with views, writes in place and arguments that overlap."""
    size = draw.choice([3, 8, 19])
    first = draw.tensor([size, size], [torch.float32])
    tensors = [
        first,
        draw.choice([first, first.t(), draw.tensor([size, size], [torch.float32])]),
        draw.tensor([size, size], [torch.float32]),
    ]
    moves = [
        lambda x, y: x + y,
        lambda x, y: (x * y).clamp(-2, 2),
        lambda x, y: x.tanh() - y[0],
        lambda x, y: torch.where(x.isnan(), y, x.t()),
        lambda x, y: x.t(),
        lambda x, y: (x @ y).tanh(),
        lambda x, y: x.mean(1, keepdim=True) * y,
        lambda x, y: x.add_(y.clone(), alpha=0.5),
        lambda x, y: x.copy_(y.t() * 0.5),
        lambda x, y: (x[1:].copy_(y[:-1] + 1), x)[1],
        lambda x, y: (x[:, 0].mul_(0.5), y)[1],
        lambda x, y: (x[0].fill_(2), x.relu_())[1],
        lambda x, y: x.flip(0) - y,  # which torch runs
        lambda x, y: torch.add(x, y, out=torch.empty(0)),
        lambda x, y: x[torch.arange(size) // 2],
    ]
    plan = [
        (draw.choice(moves), draw.random.randrange(-3, 3), draw.random.randrange(-3, 3)) for _ in range(14)
    ]

    def program(*pool):
        pool = list(pool)
        for move, one, other in plan:
            pool.append(move(pool[one], pool[other]))
        return [pool[-1] + 0, pool[-5] + 0]

    return program, tensors


@pytest.mark.parametrize("seed", range(6 * SEEDS))
def test_a_random_program_equals_torch(seed):
    assert compare(*random_program(Inputs(seed)), f"seed {seed}")


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "atanh"])
def test_float32_functions_are_good_to_a_few_units_in_the_last_place(name):
    bits = torch.randint(-(2**31), 2**31, (100_000,)).to(torch.int32)
    x = torch.cat(
        [
            bits.view(torch.float32),
            torch.linspace(-110, 110, 50_000),
            torch.randn(50_000),
            torch.tensor(SPECIAL),
        ]
    )
    function = getattr(torch, name)
    assert_close(
        capture(function, strict=True)(x),
        function(x.double()).float(),
        rtol=5e-7,
        atol=2e-38 if name == "sigmoid" else 3e-45,
        equal_nan=True,
    )


def test_long_sums_do_not_drift():
    x = torch.full((300_000, 3), 0.1)
    assert_close(
        capture(lambda x: (x.sum(), x.sum(0)))(x),
        (torch.tensor(90_000.0), torch.full((3,), 30_000.0)),
        rtol=2e-5,
        atol=0,
    )


def test_a_tall_product_is_done_in_blocks():
    a, b = torch.randn(700, 260), torch.randn(260, 9)
    assert_close(capture(lambda a, b: (a @ b).relu())(a, b), (a @ b).relu(), rtol=1e-4, atol=1e-4)


INDEXING = {
    "index": lambda table, index: table[index],
    "index_of_columns": lambda table, index: table[:, index],
    "index_select": lambda table, index: table.index_select(0, index),
    "gather": lambda table, index: table.gather(1, index[None]),
    "embedding": lambda table, index: F.embedding(index, table),
    "one_hot": lambda table, index: F.one_hot(index, 4),
    "scatter": lambda table, index: table.scatter_(0, index[None], 7.0),
    "index_put": lambda table, index: table.index_put_((index,), table.new_ones(())),
    "index_add": lambda table, index: table.index_add_(0, index, table.new_ones(2, 4)),
    "unused": lambda table, index: (table[index], None)[1],
}


@pytest.mark.parametrize("name", INDEXING)
def test_an_index_out_of_range_raises_and_touches_nothing_else(name):
    block = torch.zeros(3, 4, 4)
    for bad in 4, -5, 2**40, 2**63 - 1, -(2**63):
        function = capture(INDEXING[name], strict=True)
        for _ in range(2):
            function(block[1], torch.tensor([0, 3]))
        with pytest.raises((IndexError, RuntimeError), match=r"An index given to .* is out of bounds"):
            function(block[1], torch.tensor([1, bad]))
    assert not block[::2].any()
