"""Computes on the CPU those outputs of a compiled graph that depend only on known values.

A branch on a tensor breaks the graph, so its condition, such as `mask.all()`, is such an output.
"""

from contextlib import suppress
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from memrepro.engine.compat import dynamo_internals

from .arguments import ASSUMED_RESULTS, list_tensors
from .shadow_tensors import (
    MAX_FLOAT_BYTES,
    MAX_INTEGER_BYTES,
    ShadowTensors,
    fork_cpu_rng,
    is_float,
    is_trackable,
    move_to_host,
)


def _get_name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _list_operands(node: Node) -> list[Node]:
    return [] if _get_name(node) in ASSUMED_RESULTS else node.all_input_nodes


def _is_computable(node: Node) -> bool:
    """Return whether `node` has no effect, and a small result that the graph never modifies."""
    if node.op != "placeholder" and not dynamo_internals.is_builtin_call(node):
        return False
    if node.op != "placeholder" and ("empty" in _get_name(node) or _get_name(node) == "cuda"):
        return False
    for tensor in list_tensors(node.meta.get("example_value")):
        max_bytes = MAX_FLOAT_BYTES if is_float(tensor) else MAX_INTEGER_BYTES
        if tensor.requires_grad or not dynamo_internals.is_small_and_constant(tensor, max_bytes):
            return False
    return True


class CompiledOutputs:
    """Create it from Dynamo's `graph` before a backend has changed that."""

    def __init__(self, graph: Graph, shadows: ShadowTensors) -> None:
        self._shadows = shadows
        computable: set[Node] = set()
        for node in () if dynamo_internals.has_triton_kernel(graph) else graph.nodes:
            if computable.issuperset(_list_operands(node)) and _is_computable(node):
                computable.add(node)
        outputs = enumerate(graph.output_node().args[0])  # type: ignore[arg-type]
        self._outputs = {index: node for index, node in outputs if node in computable}
        required = set(self._outputs.values())
        for node in reversed(graph.nodes):
            if node in required:
                required.update(_list_operands(node))
        inputs = enumerate(graph.find_nodes(op="placeholder"))
        self._inputs = {index: node for index, node in inputs if node in required}
        self._calls = [
            (node, node.target, node.args, node.kwargs)
            for node in graph.nodes
            if node in required and node.op != "placeholder"
        ]

    def set_values(self, args: Any, results: Any) -> None:
        """Give shadows to those of the graph's `results` that `args` determine."""
        if not self._outputs:
            return
        shadows, values, is_random = self._shadows, {}, False
        for index, node in self._inputs.items():
            if all(map(shadows.is_known, tensors := list_tensors(args[index]))):
                values[node] = move_to_host(args[index], shadows.get_value)
                is_random |= any(map(shadows.is_random, tensors))
        with fork_cpu_rng(0), torch.no_grad():
            rng_state = torch.get_rng_state()
            for node, *call in self._calls:
                with suppress(Exception):  # an operand is unknown, or there is no CPU kernel
                    values[node] = _compute_call(node, values, *call)
            if not torch.equal(rng_state, torch.get_rng_state()):
                return
        for index, node in self._outputs.items():
            output, value = results[index], values.get(node)
            if isinstance(value, torch.Tensor) and _is_whole_storage(output):
                shadows.set_value(output, value, is_random)


def _is_whole_storage(output: torch.Tensor) -> bool:
    """A shadow covers a storage, which may also hold other outputs that are unknown."""
    is_dense = output.is_cuda and is_trackable(output) and output.is_contiguous()
    return is_dense and output.nbytes == output.untyped_storage().nbytes()


def _compute_call(node: Node, values: dict[Node, Any], *call: Any) -> Any:
    target, args, kwargs = call
    if (name := _get_name(node)) in ASSUMED_RESULTS:
        shape = node.meta["example_value"].shape
        if not all(type(size) is int for size in shape):
            raise LookupError(f"the shape of {name} is dynamic")
        return torch.full(shape, ASSUMED_RESULTS[name])
    args, kwargs = map_arg((args, kwargs), values.__getitem__)
    args, kwargs = move_to_host((args, dict(kwargs)), lambda tensor: tensor)
    if isinstance(target, str):
        return getattr(args[0], target)(*args[1:], **kwargs)
    return target(*args, **kwargs)
