"""From a graph that Dynamo has captured to a function that calls kernels."""

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node
from torch.nn.attention import SDPBackend, sdpa_kernel

from tir.errors import BuildError, ProgramError
from tir.frontend.torch.decompositions import decompositions
from tir.frontend.torch.lowering import example_of, refusal, source_line
from tir.torch.compiling import compiled
from tir.torch.launch import Launch
from tir.torch.options import Options, checked_options
from tir.torch.partition import is_update, partition
from tir.torch.report import Fallback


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
    compile_graph = aot_autograd(
        fw_compiler=functools.partial(_compile, settings, "forward"),
        bw_compiler=functools.partial(_compile, settings, "backward"),
        inference_compiler=functools.partial(_compile, settings, "inference"),
        partition_fn=min_cut_rematerialization_partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    # On a card, PyTorch would pick a fused attention that has no decomposition.
    is_on_card = any(getattr(one, "is_cuda", False) for one in examples)
    with sdpa_kernel(SDPBackend.MATH) if is_on_card else contextlib.nullcontext():
        return compile_graph(module, examples)


def _compile(options: Options, kind: str, module: GraphModule, examples: Sequence[Any]) -> Any:
    """Finds, from the last step to the first, which values have to exist as tensors."""
    graph = module.graph
    frozen = _weights(graph) if options.freeze and kind == "inference" else set()

    def leave(node: Node, reason: object) -> None:
        if not options.fallback:
            raise ProgramError(refusal(node, reason))
        options.report.fallbacks.append(Fallback(str(node.target), str(reason), source_line(node)))

    wanted: set[Node] = set()
    calls: list[Node | Launch] = []
    for work, is_optional in reversed(partition(graph, leave)):
        if isinstance(work, Node):
            if work in wanted or not is_optional:
                calls.append(work)
                wanted.update(work.all_input_nodes)
            continue
        results = [node for node in work.nodes if node in wanted and not is_update(node)]
        if results or any(map(is_update, work.nodes)):
            with unset_fake_temporarily():
                launch = Launch(compiled(kind, work, results, frozen, options), work, graph)
            calls.append(launch)
            wanted.update(launch.inputs)
    return make_boxed_func(GraphModule(module, _joined(calls[::-1], graph)).forward)


def _weights(graph: Graph) -> set[str]:
    """The names of the parameters, buffers and constants that a graph only reads."""
    arguments = graph.find_nodes(op="placeholder")
    static = [arguments[at] for at in TracingContext.get().fw_metadata.static_input_indices]
    changed = {node.args[0] for node in graph.nodes if is_update(node)}
    return {
        node.name for node in (*static, *graph.find_nodes(op="get_attr")) if node not in changed
    }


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
