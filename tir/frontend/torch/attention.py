"""PyTorch's fused attention, written out so that the rules can fuse it again.

Its own decomposition lacks the logarithm of the softmax's divisor, which the backward pass takes.
"""

import math
from typing import Any

from tir.frontend.operators import maps, views
from tir.frontend.operators.graph import Tensor, View, named
from tir.frontend.operators.indices import at_indices, generic, replaced, tidied
from tir.frontend.operators.reductions import product, reduced
from tir.frontend.torch.table import Call, as_tensor, lowers
from tir.ir.arith import simplify
from tir.ir.dtypes import boolean
from tir.ir.expr import Expr, Op, const, dtype_of, op, select
from tir.ir.traversal import variables

# The axes are the batch, the head of the keys, the head among those that share it, the query, the
# key and the depth.
QUERIES, KEYS, SCORES = "bhgqd", "bhkd", "bhgqk"


def _named(name: str, x: Tensor) -> Tensor:
    named(name, [x])
    return x


def _grouped(x: Tensor, keys: Tensor) -> Tensor:
    """Splits the heads into those of the keys, and the queries that share each."""
    batch, heads, *rest = x.shape
    return views.reshaped(x, (batch, keys.shape[1], simplify(heads // keys.shape[1]), *rest))


def _repeats(x: Tensor) -> int:
    """How many neighbouring heads are views of one, as where a model repeats its keys itself."""
    indices, source = tuple(generic(x.shape)), x
    head, count = indices[1], x.shape[1]
    while isinstance(source, View):
        indices, source = at_indices(source.indices, indices), source.inputs[0]
    match [one for one in tidied(indices, x.shape) if variables(one) & variables(head)]:
        case [Op("//", (dividend, int() as step))] if dividend == head and isinstance(count, int):
            return math.gcd(step, count)
    return 1


def _every_nth_head(x: Tensor, step: int) -> Tensor:
    shape = replaced(x.shape, 1, x.shape[1] // step)
    return views.view(x, shape, lambda at: replaced(at, 1, at[1] * step))


def _factor(queries: Tensor, scale: float | None) -> Tensor:
    working = queries.dtype.computed_as
    if scale is not None:
        return as_tensor(scale, working)
    depth = queries.shape[-1]
    if isinstance(depth, int):
        return as_tensor(1 / math.sqrt(max(depth, 1)), working)
    return maps.operated("rsqrt", working, as_tensor(depth, working))


def _added_unless_hidden(score: Expr, mask: Expr) -> Expr:
    """As a selection, so that the rules may skip the part of a cache that is not yet filled."""
    hidden = const(-math.inf, dtype_of(mask))
    return select(op("==", mask, hidden), hidden, score + mask)


def _scores(q: Tensor, k: Tensor, is_causal: bool, mask: Tensor | None, factor: Tensor) -> Tensor:
    working = factor.dtype
    # This also gives the queries a buffer of their own with plain indices, which the rules pack.
    queries = maps.operated("*", working, maps.converted(_grouped(q, k), working), factor)
    operands = [(_named("queries", queries), QUERIES), (k, KEYS)]
    scores = _named("scores", product(operands, SCORES, working))
    if mask is not None:
        whole = views.broadcast_to(maps.converted(mask, working), (*q.shape[:3], k.shape[2]))
        if q.shape[2] == 1:
            scores = maps.elementwise(_added_unless_hidden, working, scores, _grouped(whole, k))
        else:
            scores = maps.operated("+", working, scores, _grouped(whole, k))
    if is_causal:
        is_seen = maps.of_indices(scores.shape[-2:], boolean, lambda at: op(">=", *at))
        scores = maps.where(is_seen, scores, maps.full((), -math.inf, working))
    return _named("masked", scores)


def _exponentials(scores: Tensor, shift: Tensor) -> Tensor:
    beside = views.with_axis(shift, shift.rank)
    return _named(
        "exp", maps.elementwise(lambda s, m: op("exp", s - m), scores.dtype, scores, beside)
    )


def _unless_hidden(value: Expr, greatest: Expr) -> Expr:
    """A query that sees no key gets 0."""
    return select(op("==", greatest, const(-math.inf, dtype_of(greatest))), 0, value)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float,
    is_causal: bool,
    mask: Tensor | None,
    scale: float | None,
) -> list[Tensor]:
    if (step := math.gcd(_repeats(k), _repeats(v))) > 1:
        k, v = _every_nth_head(k, step), _every_nth_head(v, step)
    scores = _scores(q, k, is_causal, mask, _factor(q, scale))
    working, last = scores.dtype, scores.rank - 1
    greatest = _named("row_max", reduced(scores, "max", [last]))
    exponentials = _exponentials(scores, greatest)
    total = _named("row_sum", reduced(exponentials, "sum", [last]))
    weights = maps.operated("/", working, exponentials, views.with_axis(total, last))
    result = product([(_named("weights", weights), SCORES), (v, KEYS)], QUERIES, working)
    result = _named("attention", result)
    logarithm = maps.elementwise(lambda z, m: m + op("log", z), working, total, greatest)
    if mask is not None:
        result = maps.elementwise(_unless_hidden, working, result, views.with_axis(greatest, last))
        logarithm = maps.elementwise(_unless_hidden, working, logarithm, greatest)
    result = views.reshaped(_named("attended", maps.converted(result, q.dtype)), call.shape)
    return [result, views.reshaped(logarithm, q.shape[:3])]


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    call: Call,
    gradient: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    result: Tensor,
    logarithm: Tensor,
    dropout: Any,
    is_causal: bool,
    mask: Tensor | None,
    scale: float | None,
) -> list[Tensor]:
    factor, gradient = _factor(q, scale), _grouped(gradient, k)
    working = factor.dtype
    weights = _exponentials(_scores(q, k, is_causal, mask, factor), _grouped(logarithm, k))
    of_weights = product([(gradient, QUERIES), (v, KEYS)], SCORES, working)
    mean = product([(gradient, QUERIES), (_grouped(result, k), QUERIES)], QUERIES[:-1], working)
    operands = weights, of_weights, views.with_axis(mean, mean.rank), factor
    of_scores = maps.elementwise(lambda p, dp, m, c: p * (dp - m) * c, working, *operands)
    of_q = product([(of_scores, SCORES), (k, KEYS)], QUERIES, q.dtype)
    of_k = product([(of_scores, SCORES), (_grouped(q, k), QUERIES)], KEYS, k.dtype)
    of_v = product([(weights, SCORES), (gradient, QUERIES)], KEYS, v.dtype)
    return [views.reshaped(of_q, q.shape), of_k, of_v]
