"""The rules for a GPU."""

from functools import partial
from typing import Any

from tir.schedule.rules import fusion, inlining, sums
from tir.schedule.rules.attention_search import each_attention
from tir.schedule.rules.gpu import (
    attention,
    decoding,
    loops,
    matmul,
    reductions,
    scatters,
    wavefronts,
)
from tir.schedule.rules.rule import Rule, each_block, each_nest, each_pair


def rules(skip_neutral: bool) -> list[Rule[Any]]:
    """In the order in which they run, for the same reasons as on a CPU."""
    return [
        Rule("attention", each_attention, partial(attention.schedule, skip_neutral=skip_neutral)),
        Rule("decoding", each_attention, decoding.schedule),
        Rule("inlining", each_block, inlining.inline),
        Rule("few results", each_nest, reductions.schedule),
        Rule("long sum", each_block, sums.sum_in_parts),
        Rule("contraction", each_block, matmul.schedule),
        Rule("scatter", each_block, scatters.schedule),
        Rule("fusion", each_pair, fusion.merge_loops),
        Rule("loops", each_nest, loops.schedule),
        Rule("wavefronts", each_nest, wavefronts.schedule),
    ]
