"""The rules for a CPU."""

from functools import partial
from typing import Any

from tir.schedule.rules import branches, fusion, inlining, sums
from tir.schedule.rules.attention_search import each_attention
from tir.schedule.rules.cpu import (
    attention,
    chains,
    diagonals,
    interchange,
    loops,
    matmul,
    panels,
    passes,
    pipelines,
    pivot_rows,
    products,
    register_tiles,
    time_tiles,
)
from tir.schedule.rules.rule import Rule, each_block, each_neighbour, each_nest, each_pair


def rules(skip_neutral: bool) -> list[Rule[Any]]:
    """In the order in which they run. A nest that one rule has annotated is left by the rest."""
    return [
        # First, while its products and its softmax are as they were written.
        Rule("attention", each_attention, partial(attention.schedule, skip_neutral=skip_neutral)),
        Rule("branches", each_nest, branches.merge),
        Rule("inlining", each_block, inlining.inline),
        Rule("chain", pipelines.each_last_stage, chains.schedule),
        Rule("product's own loops", each_block, products.normalise),
        # These three sum in parts by themselves, and could not take a sum that is cut already.
        Rule("panels", each_nest, panels.schedule),
        Rule("register tiles", each_nest, register_tiles.unless_plain),
        Rule("one pass", each_nest, passes.separate),
        Rule("one pass", each_neighbour, passes.schedule),
        Rule("pivot rows", each_nest, pivot_rows.schedule),
        Rule("time tiles", each_nest, time_tiles.schedule),
        Rule("diagonals", each_nest, diagonals.schedule),
        Rule("by rows", each_nest, interchange.schedule),
        Rule("long sum", each_block, sums.sum_in_parts),
        # Before fusion, as a contraction needs a nest of its own.
        Rule("contraction", each_block, matmul.schedule),
        Rule("register tiles", each_nest, register_tiles.schedule),  # for what that refused
        Rule("pipeline", pipelines.each_last_stage, pipelines.schedule),
        Rule("fusion", each_pair, fusion.join_on_cpu),
        # Last, as it takes any nest.
        Rule("loops", each_nest, loops.schedule),
    ]
