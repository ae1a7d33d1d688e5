"""Whether a graph can be called without AOTAutograd's wrappers, which take time in each call."""

from torch._functorch._aot_autograd.descriptors import PlainAOTInput, PlainAOTOutput
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import TracingContext
from torch.fx import Graph


def needs_no_wrappers(graph: Graph, argument_count: int, has_gradients: bool) -> bool:
    """Whether a graph for inference takes just Dynamo's arguments, and gives new tensors.

    The wrappers write changed inputs back, make views of inputs and mark dynamic sizes. They also
    change the modes of PyTorch for any operator of its own, so the graph must be all kernels.
    """
    found = TracingContext.get().fw_metadata
    if found is None or found.grad_enabled_mutation is not None:
        return False
    if has_gradients and any(one.requires_grad for one in found.input_info):
        return False
    inputs = [node.meta.get("desc") for node in graph.find_nodes(op="placeholder")]
    outputs = list(graph.output_node().meta.get("desc", ()))
    changes_input = any(one.mutates_data or one.mutates_metadata for one in found.input_info)
    return (
        inputs == [PlainAOTInput(at) for at in range(argument_count)]
        and outputs == [PlainAOTOutput(at) for at in range(len(found.output_info))]
        and not changes_input
        and all(one.output_type is OutputType.non_alias for one in found.output_info)
        and not any(one.dynamic_dims for one in found.output_info)
    )
