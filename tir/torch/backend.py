"""From a graph that Dynamo has captured to a function that calls kernels."""

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node
from torch.nn.attention import SDPBackend, sdpa_kernel

from tir.errors import BuildError, ProgramError
from tir.frontend.torch.decompositions import decompositions
from tir.frontend.torch.lowering import example_of, fix_windows, refusal, source_line
from tir.frontend.torch.segments import Segment
from tir.torch.compiling import compiled
from tir.torch.launch import Launch
from tir.torch.options import Options, checked_options
from tir.torch.partition import Step, is_update, partition
from tir.torch.report import Fallback
from tir.torch.wrappers import needs_no_wrappers


def backend(
    module: GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """AOTAutograd makes functional graphs of small operators, and a backward graph if need be."""
    if mode is not None:
        raise BuildError(f'the back end "tir" has no mode {mode!r}; it takes `options`')
    settings = checked_options(options or {})
    weights = _weights(module, examples) if settings.freeze else None
    has_gradients = torch.is_grad_enabled()
    unwrapped: list[Callable[..., Any]] = []

    def compile_part(kind: str, part: GraphModule, _: Sequence[Any]) -> Any:
        is_inference = kind == "inference"
        fallbacks = len(settings.report.fallbacks)
        function = _compile(settings, kind, part, weights if is_inference else None)
        is_all_kernels = len(settings.report.fallbacks) == fallbacks
        if is_inference and is_all_kernels:
            if needs_no_wrappers(part.graph, len(examples), has_gradients):
                unwrapped.append(function)
        return make_boxed_func(function)

    compile_graph = aot_autograd(
        fw_compiler=functools.partial(compile_part, "forward"),
        bw_compiler=functools.partial(compile_part, "backward"),
        inference_compiler=functools.partial(compile_part, "inference"),
        partition_fn=min_cut_rematerialization_partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    # On a card, PyTorch would pick a fused attention that has no decomposition.
    is_on_card = any(getattr(one, "is_cuda", False) for one in examples)
    with sdpa_kernel(SDPBackend.MATH) if is_on_card else contextlib.nullcontext():
        wrapped: Callable[..., Any] = compile_graph(module, examples)
    return unwrapped[0] if unwrapped else wrapped


class _SegmentRefused(Exception):
    """Each of its operators has loops, but together they make no valid program."""

    def __init__(self, segment: Segment, cause: ProgramError) -> None:
        self.reasons = dict.fromkeys(segment.nodes, f"its kernel was refused, as {cause}")


def _compile(
    options: Options, kind: str, module: GraphModule, weights: set[int] | None
) -> Callable[..., Any]:
    """`weights` has the positions of the arguments that are frozen, if any are to be."""
    graph = module.graph
    frozen = set() if weights is None else _only_read(graph, weights)
    fix_windows(graph)
    refused: dict[Node, str] = {}
    while True:
        steps, left = partition(graph, refused)
        if left and not options.fallback:
            raise ProgramError(refusal(*next(iter(left.items()))))
        try:
            with unset_fake_temporarily():
                calls = _calls(kind, graph, steps, frozen, options)
        except _SegmentRefused as error:
            refused |= error.reasons
        else:
            break

    report = options.report
    report.fallbacks += [Fallback(str(x.target), why, source_line(x)) for x, why in left.items()]
    for launch in calls:
        if isinstance(launch, Launch):
            report.programs.append(launch.compiled.kernel.program)
            report.groups += launch.compiled.groups
    return GraphModule(module, _joined(calls, graph)).forward


def _calls(
    kind: str, graph: Graph, steps: Sequence[Step], frozen: set[str], options: Options
) -> list[Node | Launch]:
    """Finds, from the last step to the first, which values have to exist as tensors."""
    wanted: set[Node] = set()
    calls: list[Node | Launch] = []
    for work, is_optional in reversed(steps):
        if isinstance(work, Node):
            if work in wanted or not is_optional:
                calls.append(work)
                wanted.update(work.all_input_nodes)
            continue
        results = [node for node in work.nodes if node in wanted and not is_update(node)]
        if results or any(map(is_update, work.nodes)):
            try:
                launch = Launch(compiled(kind, work, results, frozen, options), work, graph)
            except ProgramError as cause:
                raise _SegmentRefused(work, cause) from None
            calls.append(launch)
            wanted.update(launch.inputs)
    return calls[::-1]


def _weights(module: GraphModule, examples: Sequence[Any]) -> set[int]:
    """The positions of the parameters and buffers among the arguments of Dynamo's graph.

    A key-value cache may have a fixed address too, but it is neither.
    """
    found = set()
    for at, node in enumerate(module.graph.find_nodes(op="placeholder")):
        source = getattr(getattr(node, "_dynamo_source", None), "name", "")
        if isinstance(examples[at], torch.nn.Parameter) or "._buffers[" in source:
            found.add(at)
    return found


def _only_read(graph: Graph, weights: set[int]) -> set[str]:
    """The names of those weights, and of the constants, that a graph does not change."""
    fixed = graph.find_nodes(op="get_attr")
    for node in graph.find_nodes(op="placeholder"):
        origin = node.meta.get("desc")
        if isinstance(origin, PlainAOTInput) and origin.idx in weights:
            fixed.append(node)
    changed = {node.args[0] for node in graph.nodes if is_update(node)}
    return {node.name for node in fixed if node not in changed}


def _joined(calls: Sequence[Node | Launch], old: Graph) -> Graph:
    graph = Graph()
    new: dict[Node, Node] = {}
    for call in calls:
        if isinstance(call, Node):
            new[call] = graph.node_copy(call, new.__getitem__)
            continue
        sizes = tuple(_symbol(graph, old, name, new) for name in call.symbols)
        results = graph.call_function(call, (sizes, *(new[node] for node in call.inputs)))
        for at, node in enumerate(call.outputs):
            new[node] = graph.call_function(operator.getitem, (results, at))
        new |= {node: new[target] for node, target in call.updates.items()}
    return graph


def _symbol(graph: Graph, old: Graph, name: str, new: Mapping[Node, Node]) -> Node:
    """The value of a symbolic size, which is an argument of the graph or an extent of one."""
    for node in old.find_nodes(op="placeholder"):
        example = example_of(node)
        if str(example) == name:
            return new[node]
        for axis, size in enumerate(getattr(example, "shape", ())):
            if str(size) == name:
                return graph.call_method("size", (new[node], axis))
    raise ProgramError(f"no argument of the graph gives the size {name}")
