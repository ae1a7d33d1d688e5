"""The rules for a CPU."""

from functools import partial
from typing import Any

from tir.schedule.rules import fusion, inlining, sums
from tir.schedule.rules.attention_search import each_attention
from tir.schedule.rules.cpu import attention, loops, matmul
from tir.schedule.rules.rule import Rule, each_block, each_nest, each_pair


def rules(skip_neutral: bool) -> list[Rule[Any]]:
    """In the order in which they run. A nest that one rule has annotated is left by the rest."""
    return [
        # First, while its products and its softmax are as they were written.
        Rule("attention", each_attention, partial(attention.schedule, skip_neutral=skip_neutral)),
        Rule("inlining", each_block, inlining.inline),
        Rule("long sum", each_block, sums.sum_in_parts),
        # Before fusion, as a contraction needs a nest of its own.
        Rule("contraction", each_block, matmul.schedule),
        Rule("fusion", each_pair, fusion.join_on_cpu),
        # Last, as it takes any nest.
        Rule("loops", each_nest, loops.schedule),
    ]
