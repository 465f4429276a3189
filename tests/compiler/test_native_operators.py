"""Compiled code against torch, over random shapes and operators, with guards around all memory."""

import math
import random

import pytest
import torch
from torch.nn import functional

from rltrain.compiler.backends.native import backend, cpus
from rltrain.compiler.backends.native.backend import Native
from rltrain.compiler.backends.native.formulas import FORMULAS
from rltrain.compiler.backends.native.scratch import Scratch
from rltrain.compiler.program import Op

aten = torch.ops.aten
GUARD = 256  # bytes of 0xFF on each side. As floats they are NaN, so reading them shows too
# Any CPU can run the code for a lesser one, and NEON's tiles can be tried on any CPU.
LESSER = {cpus.AVX512: [cpus.AVX2, cpus.OTHER], cpus.AVX2: [cpus.OTHER]}
CPUS = [cpus.this_cpu(), *LESSER.get(cpus.this_cpu(), []), cpus.NEON]


class Guarded(Scratch):
    """Scratch memory with a guard on each side of every block. It also notes the kernels."""

    def __init__(self):
        super().__init__()
        self.blocks = []
        self.kernels = []

    def place(self, kernels, buffers):
        self.kernels = kernels
        return super().place(kernels, buffers)

    def fenced(self, size):
        self.blocks.append(torch.full((size + 2 * GUARD,), 255, dtype=torch.uint8))
        return self.blocks[-1][GUARD : GUARD + size]

    def tensor(self, values):
        return self.fenced(values.nbytes).view(values.dtype).view(values.shape).copy_(values)

    def _slot(self, size, number):
        return self.fenced(size).untyped_storage()[GUARD : GUARD + size]

    def is_intact(self):
        return all((torch.cat([b[:GUARD], b[-GUARD:]]) == 255).all() for b in self.blocks)


def compiled(function, *inputs, cpu=None, threads=1):
    """Returns the results of `function` when compiled, and the operators left to torch."""
    memory = Guarded()
    native = Native(threads, cpu)
    native.scratch = memory
    inputs = [memory.tensor(x) for x in inputs]
    outputs = [memory.tensor(y.detach()) for y in function(*inputs)]

    def in_place():
        for output, y in zip(outputs, function(*inputs), strict=True):
            output.copy_(y.detach())

    run = native.record(in_place)
    left = [kernel.head.operator for kernel in memory.kernels if isinstance(kernel.head, Op)]
    for output in outputs:
        output.fill_(1)
    run()
    assert memory.is_intact()
    return outputs, left


SPECIAL = [0.0, -0.0, 1e-30, -1e-6, 0.3, -1, 1, 2, 9, -20, 87, 89, -104, 3e30]
SPECIAL += [math.inf, -math.inf, math.nan]
ELEMENT_WISE = {
    "clone": lambda a, b: a.clone(),
    "_to_copy": lambda a, b: a.bfloat16(),
    "copy": lambda a, b: a.clone().copy_(b),
    "fill": lambda a, b: a.clone().fill_(2.5),
    "zero": lambda a, b: a.clone().zero_(),
    "zeros": lambda a, b: torch.zeros(3),
    "zeros_like": lambda a, b: torch.zeros_like(a),
    "ones_like": lambda a, b: torch.ones_like(a),
    "scalar_tensor": lambda a, b: torch.where(a > b, a, 0.5),
    "add": lambda a, b: torch.add(a, b, alpha=2),
    "rsub": lambda a, b: 3 - a,
    "floor_divide": lambda a, b: whole(a) // (2 * whole(b) + 1),
    "remainder": lambda a, b: whole(a) % (2 * whole(b) + 1),
    "lerp": lambda a, b: torch.stack([a.tanh().lerp(b.tanh(), w) for w in (0.1, 0.7, 1.0)]),
    "pow": lambda a, b: torch.stack([a.pow(p) for p in (2, 3, 0.5)] + [a.abs().pow(0.4)]),
    "where": lambda a, b: torch.where(a > 0, a, b),
    "masked_fill": lambda a, b: a.masked_fill(b > 0, 7),
    "clamp": lambda a, b: torch.stack([a.clamp(-1, 2), a.clamp(min=b), a.clamp(max=b)]),
    "threshold_backward": lambda a, b: aten.threshold_backward(a, b, 0),
    "leaky_relu_backward": lambda a, b: aten.leaky_relu_backward(a, b, 0.01, True),
    "elu_backward": lambda a, b: aten.elu_backward(a.tanh(), 1, 1, 1, True, b.nan_to_num()),
    "gelu": lambda a, b: functional.gelu(a.clamp(-1e9, 1e9)),
    "gelu_backward": lambda a, b: aten.gelu_backward(a.tanh(), b.clamp(-1e9, 1e9)),
    "silu_backward": lambda a, b: aten.silu_backward(a.tanh(), b.clamp(-1e9, 1e9)),
}
TWO = "sub mul div lt le gt ge eq ne logical_and maximum minimum tanh_backward sigmoid_backward"


def whole(x):
    return x.nan_to_num().clamp(-50, 50).long()


@pytest.mark.parametrize("name", FORMULAS)
def test_each_formula_equals_torch_also_on_nan_and_infinity(name):
    def plain(a, b):
        operator = getattr(aten, name)
        return operator(a, b) if name in TWO.split() else operator(a)

    operator = ELEMENT_WISE.get(name, plain)
    rng = torch.Generator().manual_seed(0)
    special = torch.cartesian_prod(torch.tensor(SPECIAL), torch.tensor(SPECIAL))
    a, b = torch.cat([special, 3 * torch.randn(999, 2, generator=rng)]).t().contiguous()
    (actual,), left = compiled(lambda a, b: [operator(a, b)], a, b)
    assert not left
    margin = 2e-6 if "elu" in name or "backward" in name or name in ("lerp", "add") else 1e-37
    torch.testing.assert_close(actual, operator(a, b), rtol=4e-6, atol=margin, equal_nan=True)


STEPS = [
    lambda x, y, w: x.tanh() * y,
    lambda x, y, w: functional.elu(x @ w) @ w.t(),
    lambda x, y, w: functional.linear(functional.silu(functional.linear(x, w.t(), w[0])), w),
    lambda x, y, w: (x.t() @ y)[:1].tanh() + x,
    lambda x, y, w: x - x.mean(0),
    lambda x, y, w: x / (1 + y.abs().sum(1, keepdim=True)),
    lambda x, y, w: x + x.amax(1, keepdim=True) - y.amin(0) + x.mean(),
    lambda x, y, w: functional.layer_norm(x + torch.arange(x.shape[1]), x.shape[1:], w[:, 0], y[0]),
    lambda x, y, w: torch.cat([y, x, y], 1)[:, 1 : 1 + x.shape[1]],
    lambda x, y, w: torch.cat([x, y])[::2],
    lambda x, y, w: torch.stack([x, y]).mean(0),
    lambda x, y, w: (x @ torch.cat([w, w], 1))[:, -1:] * y,
    lambda x, y, w: x.clone().mul_(y).add_(y[:1]).sigmoid_(),
    lambda x, y, w: torch.zeros_like(x).add_(y).add_(x),
    lambda x, y, w: x.t().contiguous().t() * y.reshape(-1, len(y)).t(),
    lambda x, y, w: x.index_select(0, (torch.arange(len(x)) * 7) % len(x)),
    lambda x, y, w: x.cumsum(1).tanh(),
    lambda x, y, w: x.softmax(1) + y.log_softmax(0),
    lambda x, y, w: x.sin() + y.flip(1),  # the compiler knows neither
]


def normed(x, weight, bias, mean, variance, training):
    mean = mean.clone()
    variance = variance.exp()
    return functional.batch_norm(x, mean, variance, weight, bias, training, 0.3), mean, variance


WHOLE = {
    "batch norm": lambda x, v: normed(x[0], *v, training=True),
    "running statistics": lambda x, v: normed(x[0], *v, training=False),
    "plain batch norm": lambda x, v: [functional.batch_norm(x[0], None, None, training=True)],
    "softmax": lambda x, v: [(30 * x).softmax(2), (30 * x).log_softmax(2), x[0].softmax(0)],
    "pairs": lambda x, v: [(x[..., None] - x[0].detach()[:, None]).abs().mean(3)],
    "a count": lambda x, v: [x.amin(0) * (x > 0).sum(0)],
}


@pytest.mark.parametrize("name", WHOLE)
def test_norms_and_arrays_of_many_axes_are_compiled_whole(name):
    def function(x, v):
        x = x.detach().requires_grad_()
        rows = v.detach().clone()
        leaves = [x, *(row.detach().requires_grad_() for row in rows[:2])]
        results = WHOLE[name](x, [*leaves[1:], *rows[2:]])
        loss = (results[0] * results[0].detach().tanh()).sum()
        return [*results, *torch.autograd.grad(loss, leaves, materialize_grads=True)]

    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(3, 37, 19, generator=generator), torch.randn(4, 19, generator=generator)
    actual, left = compiled(function, *inputs, threads=2)
    assert not left
    torch.testing.assert_close(actual, function(*inputs), rtol=1e-4, atol=1e-4)


def random_case(seed):
    """Returns a random chain of four steps with its gradients, and inputs of random sizes."""
    rng = random.Random(seed)
    generator = torch.Generator().manual_seed(seed)
    rows, columns, inner = (rng.choice([1, 2, 3, 7, 16, 17, 33, 64, 70, 131]) for _ in range(3))
    columns = rng.choice([columns, columns, rows])  # a square invites mixing up the axes
    steps = [(rng.choice(STEPS), rng.randrange(i + 2)) for i in range(4)]

    def function(x, y, w):
        leaves = [t.detach().requires_grad_() for t in (y, x)]
        values = leaves
        w = w.detach().requires_grad_()
        for step, other in steps:
            values = [*values, step(values[-1], values[other], w)]
        loss = (values[-1] * y).sum() + w.sum()
        return [values[-1], *torch.autograd.grad(loss, [*leaves, w], materialize_grads=True)]

    x, y = torch.randn(2, rows, columns, generator=generator)
    w = torch.randn(columns, inner, generator=generator) / max(columns, inner) ** 0.5
    return function, (x, y, w)


@pytest.mark.parametrize("seed", range(50))
def test_random_programs_and_their_gradients_equal_torch(seed):
    function, inputs = random_case(seed)
    actual, _ = compiled(function, *inputs, cpu=CPUS[seed % len(CPUS)])
    for ours, theirs in zip(actual, function(*inputs), strict=True):
        assert (ours - theirs).norm() <= 2e-4 * theirs.norm() + 1e-3


@pytest.mark.parametrize("seed", range(10))
def test_the_bits_are_the_same_for_any_number_of_threads(seed, monkeypatch):
    monkeypatch.setattr(backend, "SMALLEST_SHARED", 1)
    monkeypatch.setattr(backend, "SMALLEST_PART", 1)
    function, inputs = random_case(seed)
    one, *others = (compiled(function, *inputs, threads=n)[0] for n in (1, 2, 5))
    for other in others:
        torch.testing.assert_close(other, one, rtol=0, atol=0)


@pytest.mark.parametrize("cpu", CPUS, ids=str)
def test_large_products_in_each_orientation(cpu):
    a, b = torch.randn(2, 259, 259, generator=torch.Generator().manual_seed(0))

    def products(a, b):
        return [a @ b, (a @ b.t()).relu(), a.t() @ b, a[::2, 1::2] @ b[1::2, ::3]]

    torch.testing.assert_close(
        compiled(products, a, b, cpu=cpu)[0], products(a, b), atol=2e-4, rtol=0
    )


@pytest.mark.parametrize("how", ["sum", "mean", "amax", "amin"])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_reduction_passes_on_nan_and_infinity_from_any_place(how, bad):
    x = torch.ones(37, 37).fill_diagonal_(bad)

    def reductions(x):
        return [getattr(x, how)(axes) for axes in (0, 1, (0, 1))]

    torch.testing.assert_close(compiled(reductions, x)[0], reductions(x), equal_nan=True)


def test_searching_and_scattering_equal_torch():
    rng = torch.Generator().manual_seed(0)
    weights = torch.randint(3, (5, 21), generator=rng).float()
    indices = torch.tensor([4, 0, 4, 20])

    def lookups(weights, indices):
        sums = weights.cumsum(1)
        values = weights[0, :4] - torch.arange(4)
        return [
            torch.searchsorted(sums, weights * 11),
            torch.searchsorted(sums[0], weights * 11),
            sums[1].clone().scatter_reduce_(0, indices, values, "amax", include_self=False),
            sums[2].clone().scatter_(0, indices[1:], values),
        ]

    actual, left = compiled(lookups, weights, indices)
    assert left == [aten.arange.default]
    torch.testing.assert_close(actual, lookups(weights, indices), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("operator", "bad"),
    [(lambda x, i: x.index_select(0, i), 10**12), (lambda x, i: x.long() // i, 0)],
)
def test_a_bad_index_or_divisor_raises_and_does_not_crash(operator, bad):
    x = torch.ones(3)
    i = torch.tensor([1, 2, 1])
    result = torch.zeros(3)
    run = Native(1).record(lambda: result.copy_(operator(x, i)))
    i[1] = bad
    with pytest.raises(IndexError):
        run()


@pytest.mark.parametrize(
    "operator",
    [
        lambda a: (a @ a).view(torch.bfloat16)[:, 13],
        lambda a: a.bfloat16() == 0.1,
        lambda a: (a.long() + 2**40 + 1).masked_fill(a > 0.5, 2.0),
        lambda a: a**math.inf,
    ],
)
def test_unusual_types_and_arguments(operator):
    a = torch.eye(9).clamp(min=0.1)
    torch.testing.assert_close(compiled(lambda a: [operator(a)], a)[0], [operator(a)])
