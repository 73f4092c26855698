"""The machine code of a graph gives what torch does, on inputs that it was not recorded with."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from lightrl.fast import graphs
from lightrl.fast.native.program import Program
from lightrl.fast.native.statements import Call

CPU = torch.device("cpu")
ODD = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 1e-30, 30.0, -100.0, 1e30, math.inf, -math.inf, math.nan]


def agrees(function, make, *, in_c=True, **tolerance):
    """`function` gives a list of tensors, and may write to those that `make` gives."""
    inputs = make()
    program = Program(graphs.record(lambda: [each.detach().clone() for each in function(*inputs)], CPU)[0])
    assert not in_c or not [each.operation for each in program.calls if isinstance(each, Call)]
    for _ in range(2):
        fresh = make()
        for own, new in zip(inputs, fresh, strict=True):
            own.detach().copy_(new.detach())
        program.run(1)
        expected = [each.detach() for each in function(*fresh)]
        assert_close(
            [program.outputs, inputs], [expected, fresh], equal_nan=True, **{"atol": 2e-6, "rtol": 1e-5} | tolerance
        )


def odd_values(dtype=torch.float32):
    pairs = torch.cartesian_prod(*[torch.tensor(ODD + (3 * torch.randn(11)).tolist(), dtype=dtype)] * 2)
    return list(pairs.T.contiguous())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_pointwise_operations_keep_torchs_nans_and_infinities(dtype):
    names = "sqrt rsqrt exp expm1 log log1p log2 sin cos tan asin acos atan sinh cosh tanh asinh atanh erf floor ceil"
    names += " trunc abs round reciprocal sigmoid neg relu isnan isfinite logical_not square"
    both = "add sub mul div atan2 maximum minimum eq ne lt le gt ge logical_and logical_or clamp_min clamp_max"

    def function(x, y):
        found = [getattr(x, name)() for name in names.split()] + [getattr(x, name)(y) for name in both.split()]
        found += [F.elu(x), F.softplus(x), x.clamp(-1, 2), x.nan_to_num(0, 1, 2), x.where(y > 0, 3.0), 2 - x, x**3]
        return [*found, x.clamp(-99, 99) % 1.5, x.clamp(-99, 99) % -2, x.masked_fill(y < 0, -math.inf), x.bool()]

    agrees(function, lambda: odd_values(dtype))


def test_tanh_is_close_and_never_beyond_one():
    x = torch.cat([torch.linspace(-12, 12, 200_000), torch.logspace(-30, 0, 1000)])
    agrees(lambda x: [x.tanh(), x.tanh().abs() <= 1], lambda: [x.clone()], atol=0, rtol=5e-7)


def test_integers_and_booleans():
    def function(a, b, small, flag):
        return [
            *(a % 7, a // 3, a >> 5, a * -7046029254386353131, a ^ b, a & 255, ~a, a.abs(), a.sign(), a / 2, a > 0.5),
            *(small + small, small * 0.5, small.sum(), ~flag, flag | (a > b), flag + flag, flag.cumsum(0), 1 * flag),
            *(a.double().float().long(), flag.any(), flag.all(), a.count_nonzero(), a.amax(), a.argmin(0), a.clamp(0)),
        ]

    def make():
        return [*torch.randint(-99, 99, (2, 40)), torch.randint(256, (40,), dtype=torch.uint8), torch.rand(40) < 0.5]

    agrees(function, make)


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 1, 3), (17, 9, 40), (3, 300, 200)])
def test_reductions_and_views(shape):
    def function(x):
        x = x.transpose(0, 1)
        found = [x.sum(), x.mean((0, 2)), x.max(), x.roll(1, 1), x.flip(2), torch.cat([x, 2 * x[:, :1]], 1)]
        for dim in range(3):
            found += [x.sum(dim), x.amin(dim, True), *x.round().max(dim), x.softmax(dim), x.log_softmax(dim)]
            found += [x.cumsum(dim), torch.stack([x, -x], dim), x - x.mean(dim, True), x[..., ::2].sum(dim, True)]
        return found

    agrees(function, lambda: [torch.randn(shape)], atol=1e-3)


@pytest.mark.parametrize("threads", [1, 2])
def test_products_of_any_size_and_layout(threads):
    sizes = [(1, 1, 1), (1, 64, 5), (8, 3, 64), (300, 7, 2), (2, 600, 70), (270, 40, 130), (7, 257, 17), (33, 1, 33)]

    def function(*factors):
        found = []
        for left, right in zip(factors[::2], factors[1::2], strict=True):
            for a in (left, left.mT.contiguous().mT, left[:1].expand_as(left)):
                found += [each for b in (right, right.mT.contiguous().mT) for each in (a @ b, a[0] @ b[1])]
        return found

    torch.set_num_threads(threads)
    try:
        agrees(function, lambda: [torch.randn(2, *s) for a, b, c in sizes for s in ((a, b), (b, c))], atol=2e-4)
    finally:
        torch.set_num_threads(1)


def test_indexing_reads_and_writes():
    def function(x, rows, columns):
        found = [x[rows], x[rows - 6, columns], x.index_select(1, columns), x.gather(1, columns[:, None]), x.take(rows)]
        found += [
            x.index_add(0, rows, x[:4], alpha=2),
            x.index_put((rows,), x[0], True),
            x.scatter(1, columns[:, None], 5),
        ]
        x[torch.arange(2)] = x[2:4] + 1
        x[:, 1:] += x[:, :-1].clone()
        return [*found, x.index_copy(1, torch.arange(1), x[:, 3:4])]

    agrees(function, lambda: [torch.randn(6, 20), torch.randint(6, (4,)), torch.randint(20, (4,))])


@pytest.mark.parametrize("index", [-7, 6, 2**40])
@pytest.mark.parametrize("use", [lambda x, i: x[i], lambda x, i: x.index_put((i,), x[0]), lambda x, i: x[i % 2, i]])
def test_an_index_that_is_out_of_range_is_an_error(use, index):
    x, indices = torch.zeros(6, 6), torch.zeros(3, dtype=torch.int64)
    program = Program(graphs.record(lambda: [use(x, indices).clone()], CPU)[0])
    indices[1] = index
    with pytest.raises(IndexError, match="out of range"):
        program.run(1)


def test_gradients_and_whatever_is_left_to_torch():
    activations = [nn.Tanh(), nn.ReLU(), nn.ELU(), nn.SiLU(), nn.Softplus(), nn.Sigmoid(), nn.GELU(), nn.Softmax(-1)]
    dense, lstm = nn.Sequential(nn.Conv1d(3, 4, 2), nn.LayerNorm(7), nn.Linear(7, 5)), nn.LSTM(5, 4)

    def function(x):
        y = dense(x)
        loss = (
            sum(each(y)[:, 1:, 0].square().mean() for each in activations) + lstm(y)[0].sum() + y.sort().values[0].var()
        )
        loss = loss + F.huber_loss(y, y.detach().flip(0), reduction="none", delta=0.3).sum() + y.log_softmax(1).amin()
        return [loss, *torch.autograd.grad(loss, [x, *dense.parameters(), *lstm.parameters()])]

    agrees(function, lambda: [torch.randn(6, 3, 8, requires_grad=True)], in_c=False, atol=1e-4)


VIEWS = [lambda x: x, lambda x: x.T, lambda x: x[:1], lambda x: x[:, 2:3], lambda x: x[1, 1], lambda x: x.diagonal()]
STEPS = [
    lambda a, b, view: a + view(b),
    lambda a, b, view: (a * view(b)).tanh(),
    lambda a, b, view: a.mul_(0.5).add_(view(b).clone()),
    lambda a, b, view: (view(a).copy_(view(b) * 2), a)[1],
    lambda a, b, view: (view(a).zero_(), b.T)[1],
    lambda a, b, view: a - view(b).sum(),
    lambda a, b, view: a - b.sum(0) / 9,
    lambda a, b, view: a / b.abs().sum(1, True).clamp(min=1),
    lambda a, b, view: a @ b.T / 9,
    lambda a, b, view: torch.cat([a[:2], b[2:]]),
    lambda a, b, view: a.sort(0).values,
]
PROGRAMS = st.lists(
    st.tuples(st.sampled_from(STEPS), st.integers(0, 99), st.integers(0, 99), st.sampled_from(VIEWS)),
    min_size=8,
    max_size=25,
)


@settings(max_examples=25)
@given(PROGRAMS, st.sampled_from([3, 9]))
def test_fusing_keeps_the_order_of_reads_and_writes(steps, size):
    def function(*values):
        values = list(values)
        for step, first, second, view in steps:
            values.append(step(values[-1 - first % len(values)], values[second % len(values)], view))
        return values[-3:]

    agrees(function, lambda: [torch.randn(size, size) for _ in range(2)], in_c=False, atol=1e-4)
