import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.scipy import special
from with_jax import check, normal, temporaries

import tir
from tir.codegen import build
from tir.frontend.operators.measures import MOST_NODES
from tir.ir.arith import is_affine
from tir.ir.expr import Op
from tir.ir.stmt import Block
from tir.ir.traversal import find
from tir.schedule import auto_schedule

S, D = 11, 6
ODD = np.array(
    [
        0,
        -0.0,
        1e-9,
        -1e-9,
        0.5,
        -0.5,
        1,
        -1,
        2.5,
        -3.5,
        9,
        -9,
        300,
        -300,
        3e9,
        -3e9,
        1e30,
        np.inf,
        -np.inf,
        np.nan,
    ],
    "f4",
)


def divided_last(q, k, v, keep):
    s = jnp.where(keep, q @ k.mT, -1e30)
    e = jnp.exp2(s - s.max(-1, keepdims=True))
    return e @ v / e.sum(-1, keepdims=True)


def grouped(q, k, v, keep):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k[:, :2], v[:, :2]))
    return jax.nn.dot_product_attention(
        q, k, v, mask=keep, is_causal=True, local_window_size=(4, 0)
    )


@pytest.mark.parametrize(
    "attention",
    [
        lambda q, k, v, keep: jax.nn.softmax(jnp.where(keep, q @ k.mT / 5, -jnp.inf)) @ v,
        lambda q, k, v, keep: (
            jax.nn.softmax(
                3 * jnp.tanh(jnp.einsum("bhqd,bhkd->bhqk", q / 5, k)) + (1 - keep) * -1e4
            )
            @ v
        ),
        divided_last,
        grouped,
    ],
)
def test_attention(attention):
    q, k, v = normal(3, 1, 4, S, D)
    keep = normal(1, 1, S, S) > -0.5
    keep[..., 5, :] = False
    q[..., 5, :] = 0  # so that adding the fill rounds nothing
    check(attention, q, k, v, keep, scheduled=True)


def test_a_model_with_a_pytree_of_weights():
    def model(weights, tokens):
        x = jax.nn.standardize(weights["table"][tokens]) * weights["gain"]
        for w in weights["layers"]:
            x = x + jax.nn.gelu(x @ w, approximate=False) @ jax.nn.relu(w.T)
        return {"log_p": jax.nn.log_softmax(jax.nn.silu(x)), "best": x.argmax(-1)}

    weights = {
        "table": normal(9, D),
        "gain": normal(D),
        "layers": [normal(D, 7) / 3, normal(D, 9) / 3],
    }
    program = check(model, weights, np.array([[3, -1, 8], [0, 0, 5]]), scheduled=True)
    assert [one.name for one in program.params] == [
        *(
            "weights_gain",
            "weights_layers_0",
            "weights_layers_1",
            "weights_table",
            "tokens",
            "out_best",
            "out_log_p",
        )
    ]


def test_what_is_stored():
    def attend(q, k, v):
        unused = jnp.sort(q)  # noqa: F841
        return jax.nn.softmax((q / 2) @ k.T * 3 + 1) @ v

    program = tir.from_jax(attend, *[jax.ShapeDtypeStruct((S, D), np.float32)] * 3)
    assert temporaries(program) == ["div", "dot", "add", "reduce_max", "exp", "reduce_sum", "div_1"]
    assert len(program.body) == len(list(find(program, Block))) == 8
    assert "maximum" not in str(program)


@pytest.mark.parametrize(
    "view",
    [
        lambda y: y.T,
        lambda y: y.reshape(4, 2, 3).transpose(1, 0, 2)[None],
        lambda y: y.reshape(-1).reshape(4, 1, 6),
    ],
)
def test_a_product_writes_its_output_through_views(view):
    program = check(lambda a, b: view(a @ b), normal(4, 5), normal(5, 6), scheduled=True)
    assert not program.temporaries and "//" not in str(program) and "%" not in str(program)


def test_results_that_are_read_again():
    def reread(a, b):
        y, z = a @ b, b.T @ b
        return y.reshape(4, 2, 3).swapaxes(0, 2), z.T.reshape(-1), y @ z

    assert temporaries(check(reread, normal(4, 5), normal(5, 6))) == ["dot"]


ROWS, COLUMNS = np.arange(S)[:, None], np.arange(S)


@pytest.mark.parametrize(
    "mask",
    [
        lambda: jnp.arange(S)[:, None] >= jnp.arange(S),
        lambda: jnp.tril(jnp.ones((S, S), bool)) & ~jnp.tril(jnp.ones((S, S), bool), -4),
        lambda: jnp.logical_not(jnp.triu(jnp.ones((S, S)), 1) == 1),
        lambda: abs(jnp.asarray(ROWS) - jnp.asarray(COLUMNS)) < 3,
        lambda: jnp.where(
            jnp.arange(S) < 2, True, jnp.arange(S)[:, None] // 4 == jnp.arange(S) // 4
        ),
        lambda: jnp.tri(S, dtype=bool) ^ jnp.eye(S, dtype=bool),
    ],
)
def test_masks_on_indices_are_affine(mask):
    program = check(lambda s: jnp.where(mask(), s, -jnp.inf), normal(S, S))
    (block,) = find(program, Block)
    assert block.value.name == "select" and is_affine(block.value.args[0])


def test_indices_wrap_where_they_do_not_fit():
    def wrapping():
        small, centred = jnp.arange(20, dtype=jnp.int8), jnp.arange(20) - 9
        return (
            small * 20 > 0,
            small.astype(jnp.uint8) - 5 < 9,
            centred * 2**29 < 0,
            lax.div(centred, 4),
            lax.rem(centred, 4),
        )

    check(wrapping)


def test_views():
    def views(x):
        return (
            x.reshape(6, 4).T.reshape(3, 8),
            lax.reshape(x, (4, 6), (2, 0, 1)),
            x[1:, ::-2, 1::2],
            x[:, :1].squeeze(1),
            x[:1, :, :1] + x[:, :1],
            jnp.tile(x, (2, 1, 2)),
            jnp.repeat(x, 2, 1),
            jnp.split(x, [1, 1], 2),
            jnp.unstack(x),
            jnp.concatenate([x, x[:, :0], 2 * x[:, :1], x], 1),
            jnp.stack([x, -x], 2),
            lax.stop_gradient(x),
            lax.pad(x, 7.0, [(0, 0, 0), (-1, 2, 1), (2, -1, 0)]),
            jnp.roll(x, 1, 2),
            lax.broadcasted_iota("f4", (2, 3), 1),
        )

    check(views, normal(2, 3, 4), rtol=0, atol=0)


def test_indices_from_data():
    def lookups(x, at, n):
        return (
            x[at],
            x[:, at],
            x[at, at[::-1]],
            jnp.take(x, at, 0),
            jnp.take(x, at, 1, mode="clip"),
            x[at.astype(jnp.uint8)],
            x.at[at].get(mode="fill", fill_value=5),
            jnp.take(x.astype(jnp.int8), at, 0),
            jnp.take(x > 0, at, 0),
            jnp.take_along_axis(x, at[:4, None], 1),
            jax.vmap(lambda row, i: lax.dynamic_slice(row, (i,), (2,)))(x, at[:4]),
            x[n],
            x[np.array([2, 0, 1])],
            x[jnp.arange(6) - 1],
            jax.nn.one_hot(at, 4) @ x,
            lax.dynamic_update_slice(x, -x[:2, :3], (n, at[2])),
            lax.select_n(at[:5] % 3, x[0], x[1], x[2]),
        )

    check(
        lookups,
        normal(4, 5),
        np.array([0, -1, 3, 4, 5, -6, 2**31 - 1], np.int32),
        3,
        scheduled=True,
    )


def test_products():
    def products(a, b, h, n):
        return (
            lax.dot_general(a, b, (([2, 0], [0, 2]), ([], []))),
            lax.dot_general(b, a, (([0], [2]), ([2], [0]))),
            jnp.outer(a[0, 0], b[0, 0]),
            a[..., :1] @ b[:1, :, 0],
            a[..., :0] @ b[:0, :, 0],
            (a > 0) @ (b[..., 0] > 0),
            jnp.dot(h, h.T, preferred_element_type="f4"),
            n @ n.T,
            jnp.dot(n, n.T, preferred_element_type="i4"),
            h @ h.T,
            jnp.einsum("ij,kj->ik", n, h),
        )

    a, b = normal(2, 3, 4), normal(4, 5, 2)
    check(
        products,
        a,
        b,
        (normal(2, 300) * 8).round().astype(jnp.bfloat16),
        (normal(3, 300) * 30).astype(np.int8),
        scheduled=True,
    )


def test_reductions():
    def reduced(x, n):
        return (
            x.sum((0, 2)),
            x.prod(1),
            x.max(),
            x.min(0),
            (x > 0).any(1),
            (x > 0).all(),
            x.argmax(2),
            x.argmin(1),
            x.var(-1),
            x[:1].sum(0),
            x[:1].argmax(0),
            x[:0].prod(0),
            x[:0].sum(1),
            n.sum(),
            n.max(),
            n.argmax(),
            (n > 0).argmin(),
            jax.nn.logsumexp(x, 1),
            x.astype(jnp.float16).max(1),
        )

    x = normal(2, 3, 4)
    x[1, 1, 2], x[0, 0, :2] = np.nan, 9
    check(reduced, x, np.array([100, 100, -7], np.int8))


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-5), (np.float16, 2e-3)])
def test_functions_of_floats(dtype, rtol):
    def functions(x):
        unary = (
            lax.exp,
            lax.log,
            lax.tanh,
            lax.erf,
            lax.erfc,
            lax.log1p,
            lax.expm1,
            lax.logistic,
            lax.asin,
            lax.acos,
            lax.atan,
            lax.sinh,
            lax.cosh,
            lax.asinh,
            lax.acosh,
            lax.atanh,
            jnp.log2,
            jnp.log10,
            lax.sqrt,
            lax.rsqrt,
            lax.sign,
            lax.square,
            lax.floor,
            lax.ceil,
            lax.round,
            jnp.round,
            lax.is_finite,
            lax.abs,
            jax.nn.softplus,
            jax.checkpoint(lax.neg),
        )
        return (
            [f(x) for f in unary],
            x**3,
            x**-2,
            x**0,
            x**11,
            x**2.5,
            lax.rem(x[:, None], x[None]),
            jnp.maximum(x[:, None], x),
            jnp.arctan2(x[:, None], x),
            jnp.copysign(x[:, None], x),
            lax.clamp(dtype(-1), x, dtype(2)),
            jnp.tan(jnp.clip(x, -9, 9)),
            [x.astype(to) for to in ("i1", "u1", "i4", "u4", bool, jnp.bfloat16)],
        )

    with np.errstate(over="ignore"):
        check(functions, ODD.astype(dtype), rtol=rtol, atol=float(np.finfo(dtype).tiny))


@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
def test_functions_of_integers(dtype):
    def functions(x):
        a, b = jnp.meshgrid(x, x)
        binary = (
            lax.div,
            lax.rem,
            jnp.floor_divide,
            jnp.mod,
            lax.mul,
            lax.sub,
            lax.min,
            lax.lt,
            lax.bitwise_xor,
            lax.bitwise_and,
            lax.shift_left,
            lax.shift_right_logical,
            lax.shift_right_arithmetic,
        )
        return (
            [f(a, b) for f in binary],
            lax.sign(x),
            lax.population_count(x),
            abs(x),
            -x,
            ~x,
            x**3,
            x / 2,
            x.astype("i1"),
            (a > 0) < (b > 0),
        )

    check(functions, np.array([0, 1, -1, 2, -2, 7, -7, 33, 2**31 - 1, -(2**31)]).astype(dtype))


def test_64_bits():
    with jax.enable_x64():
        x, at = np.array([1e-12, 1e19, -1e19, 0.1]), np.array([1, 2**63 + 1], np.uint64)
        check(
            lambda x, at: (jnp.log1p(x) @ x, jnp.expm1(x), x.astype("i8"), x.astype("u8"), at + at),
            x,
            at,
            rtol=1e-14,
            atol=0,
        )
        check(lambda: jnp.arange(5) * 1000 * (2**61 + 12345) + jnp.int64(2**61 + 1) * 77)


def test_arguments_and_results():
    def mixed(x, unused, scale, out, empty):
        y = x @ x.T
        return x, 2.5, y, y, y.T * scale, out + 1, empty * 2, jnp.zeros((2, 1), bool)

    program = check(
        mixed,
        normal(2, 3, dtype=float),
        normal(4),
        0.5,
        np.array(7, np.int16),
        normal(0, 3),
        scheduled=True,
    )
    assert str(program).startswith(
        "def mixed(x: f64[2, 3], unused: f32[4], scale: f32, out: i16[()], empty: f32[0, 3], out_0:"
    )


def test_gradients_and_custom_rules():
    @jax.custom_vjp
    def doubled(x):
        return 2 * x

    doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (3 * g,))
    check(
        lambda w, x: (doubled(x), jax.grad(lambda w: (jnp.tanh(doubled(x @ w)) ** 2).mean())(w)),
        normal(3, 4),
        normal(2, 3),
    )


def test_constants():
    weights, ones = normal(3, 4), np.ones(4, np.float32)
    program = check(
        lambda x: jax.jit(lambda y: y @ weights)(x) * ones + jnp.array([0.0, -0.0, 0, 1]),
        normal(2, 3),
        scheduled=True,
    )
    assert len(program.buffers) - len(program.params) - len(program.temporaries) == 2


def test_a_long_chain_stays_small():
    def iterated(x):
        return functools.reduce(lambda y, _: y * y - 0.1, range(40), x)

    program = check(iterated, normal(3) / 10)
    assert max(len(list(find(block.value, Op))) for block in find(program, Block)) <= 2 * MOST_NODES


def test_a_layout_constraint_keeps_its_tiling():
    def tiled(x):
        return with_layout_constraint(x * 2, Layout((1, 0), ((2, 4),))) + 1

    program, x = tir.from_jax(tiled, normal(3, 5)), normal(3, 5)
    scheduled = auto_schedule(program, "c").program
    assert scheduled.buffers["laid_out"].layout.xla == tir.Layout.parse("{0,1:T(2,4)}")
    assert np.array_equal(build(scheduled)(x), x * 2 + 1)


@pytest.mark.parametrize(
    ("fn", "example", "message"),
    [
        (
            lambda x: jnp.sort(lax.top_k(x, 2)[0]),
            normal(3),
            r"the JAX primitives sort, top_k\n(  \w+, at .*test_jax.py:\d+.*\n?){2}",
        ),
        (
            lambda x: lax.while_loop(lambda y: y.sum() < 9, jnp.exp, x),
            normal(3),
            r"while is supported only if it counts up to a bound.*, at .*test_jax.py:\d+",
        ),
        (lambda x: x.at[0].apply(jnp.sin), normal(3), "scatter is not supported with a function"),
        (lambda x: (jax.debug.print("{}", x), x), normal(3), "debug_print has a side effect"),
        (
            lambda x: jnp.dot(x, x, precision="BF16_BF16_F32"),
            normal(3),
            "dot_general is not supported with the algorithm",
        ),
        (jnp.bitwise_or.reduce, np.arange(3), "reduce_or is not supported on i32"),
        (lambda z: z, normal(3, dtype=np.complex64), "argument z has the type complex64"),
        (
            lambda x: x.astype(jnp.float8_e4m3fn).astype("f4"),
            normal(3),
            "convert_element_type has the type float8_e4m3fn",
        ),
        (lambda x: x, "text", "JAX cannot trace"),
        (lambda x: x if x > 0 else -x, 1.0, "JAX cannot trace"),
    ],
)
def test_refusals(fn, example, message):
    with pytest.raises(tir.ProgramError, match=message):
        tir.from_jax(fn, example)


def test_an_algorithm_that_only_repeats_the_types_is_no_obstacle():
    q = np.random.default_rng(0).standard_normal((5, 2, 8)).astype(np.float16)
    program = tir.from_jax(jax.nn.dot_product_attention, q, q, q)
    np.testing.assert_allclose(
        tir.interpret(program, q, q, q),
        jax.nn.dot_product_attention(*[q.astype(np.float32)] * 3),
        atol=5e-3,
    )


def repeated(step, count):
    return lambda x: functools.reduce(lambda y, _: step(y), range(count), x)


def nested_jit(x):
    """Each level is traced before the next, so JAX itself never recurses far."""
    inner = jnp.sin
    for _ in range(700):
        inner = jax.jit(lambda y, inner=inner: inner(y) + 1)
        inner.trace(x)
    return inner(x)


LONG = {
    "calls": repeated(jnp.sin, 3000),
    "arithmetic": repeated(lambda y: 1 - y * 0.999, 1500),
    "residuals": repeated(lambda y: y - abs(y) / 1024, 1010),
    "views": repeated(lambda y: y.reshape(3, 4).T.reshape(-1), 100),
    "shifts": repeated(lambda y: lax.pad(y[1:], 0.5, [(0, 1, 0)])[::-1], 100),
    "concatenate": lambda x: jnp.concatenate([x + n for n in range(600)]),
    "lax.concatenate": lambda x: lax.concatenate([x[: n % 3] + n for n in range(600)], 0),
    "stack": lambda x: jnp.stack([x * n for n in range(300)], 1),
    "select_n": lambda x: lax.select_n(jnp.arange(12) * 27 + (x > 0), *(x + n for n in range(300))),
}


@pytest.mark.parametrize("name", LONG)
def test_a_long_graph(name):
    x, limit = normal(12), sys.getrecursionlimit()
    program = tir.from_jax(LONG[name], x)
    np.testing.assert_allclose(build(program)(x), LONG[name](jnp.asarray(x)), rtol=1e-4)
    assert tir.parse(str(program)) == program and sys.getrecursionlimit() == limit


def test_calls_nested_deeply():
    x = normal(3)
    np.testing.assert_allclose(build(tir.from_jax(nested_jit, x))(x), np.sin(x) + 700, rtol=1e-5)


def test_functions_whose_primitives_differ_between_releases_of_jax():
    def functions(x):
        smooth = (
            jnp.tanh,
            jnp.arcsin,
            lax.erf,
            lax.erfc,
            jnp.sinc,
            special.ndtr,
            functools.partial(jax.nn.gelu, approximate=False),
        )
        slopes = [jax.grad(lambda y, f=f: f(y).sum())(x / 4) for f in smooth]
        values = [f(x) for f in (jnp.sinc, special.ndtr, special.log_ndtr, jnp.modf)]
        return (
            slopes,
            values,
            special.kl_div(abs(x), 0.7),
            jnp.log2(abs(x)),
            jnp.hanning(9),
            jnp.empty_like(x) * 0,
        )

    check(functions, np.linspace(-3.3, 3.3, 23, dtype=np.float32))


@pytest.mark.skipif(not hasattr(lax, "log2"), reason="an older JAX divides two logarithms")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_primitives_of_newer_releases_are_exact_where_they_should_be(dtype):
    whole = np.arange(-120, 120, dtype=dtype)
    with jax.enable_x64():
        program = tir.from_jax(
            lambda x, y: (lax.log2(x), lax.sinpi(y / 2), lax.cospi(y / 2)), 2**whole, whole
        )
    want = whole, np.sin(whole * np.pi / 2).round(), np.cos(whole * np.pi / 2).round()
    np.testing.assert_array_equal(build(program)(2**whole, whole), want)


@pytest.mark.parametrize(
    ("dtype", "bits"), [(np.float32, np.int32), (np.float16, np.uint16), (jnp.bfloat16, np.int16)]
)
def test_bitcasts(dtype, bits):
    top = np.arange(2**16, dtype=np.uint32)
    patterns = (
        np.concatenate([top << 16, (top << 16) - 1, top * 65521]) if bits is np.int32 else top
    ).astype(bits)
    floats = patterns.view(dtype)
    program = tir.from_jax(
        lambda x, n: (lax.bitcast_convert_type(x, bits), lax.bitcast_convert_type(n, dtype)),
        floats,
        patterns,
    )
    for run in functools.partial(tir.interpret, program), build(auto_schedule(program).program):
        as_bits, as_floats = run(floats, patterns)
        for got in as_bits, as_floats.view(bits):
            np.testing.assert_array_equal(got, patterns)
