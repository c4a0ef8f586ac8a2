"""Routing in an ONNX graph: each head is an `If` node, which runs only if the image needs it.

PyTorch traces every head and marks its outputs. The nodes that only those outputs depend on then
move into a branch.
"""

import copy
from collections.abc import Mapping, Sequence

import torch
from onnxscript import ir

from adapt.methods.adapt_plus.head_fusion import HeadQueries, concatenate_queries
from adapt.methods.adapt_plus.model import MultiHeadMask2Former
from adapt.methods.adapt_plus.routing import TrunkOutput, find_absent_heads
from adapt.modeling.segmenter import Segmenter
from adapt.structures import ImageSizes

# The marker's inputs are a condition, n values for when it is true, and n for when it is false.
MARKER_DOMAIN, MARKER_TYPE = "adapt", "Select"


class _RoutingTracer(MultiHeadMask2Former):
    def _run_selected_heads(
        self, trunk_outputs: Mapping[int, TrunkOutput], image_sizes: ImageSizes
    ) -> HeadQueries:
        is_absent = find_absent_heads(trunk_outputs, self.is_head_class, self.routing_threshold)
        is_selected = ~(is_absent & torch.tensor([self.has_statistics[i] for i in trunk_outputs]))
        heads, query_flags = [], []
        for position, (index, trunk) in enumerate(trunk_outputs.items()):
            queries = self._run_head(index, trunk, image_sizes)
            placeholders = [torch.zeros(field.shape, dtype=field.dtype) for field in queries]
            fields = torch.onnx.ops.symbolic_multi_out(
                f"{MARKER_DOMAIN}::{MARKER_TYPE}",
                [is_selected[position], *queries, *placeholders],
                dtypes=[field.dtype for field in queries],
                shapes=[field.shape for field in queries],
                version=1,
            )
            heads.append(HeadQueries._make(fields))
            query_flags.append(is_selected[position].expand(len(queries.class_scores)))
        rows = torch.cat(query_flags).nonzero()[:, 0]
        torch._check(rows.shape[0] > 0)  # at least one head is selected
        return HeadQueries._make(f.index_select(0, rows) for f in concatenate_queries(heads))


def make_routing_traceable(model: Segmenter) -> Segmenter:
    """Return `model`, or if it has several heads, a shallow copy that marks their outputs."""
    if isinstance(model, MultiHeadMask2Former):
        model = copy.copy(model)
        if len(model.active_indices) > 1:
            model.__class__ = _RoutingTracer
        else:
            model.routing_threshold = 0.0  # so that `select_heads` reads no tensor
    return model


def convert_markers_to_branches(graph: ir.Graph) -> None:
    """Replace each marker of `graph` with an `If` node."""
    for marker in [node for node in graph if node.domain == MARKER_DOMAIN]:
        condition, *values = (value for value in marker.inputs if value)
        true_values, false_values = values[: len(values) // 2], values[len(values) // 2 :]
        branches = {
            "then_branch": _build_branch(true_values, f"{marker.name}_then"),
            "else_branch": _build_branch(false_values, f"{marker.name}_else"),
        }
        if_node = ir.node("If", [condition], branches, num_outputs=len(true_values))
        ir.convenience.replace_nodes_and_values(
            graph, marker, [marker], [if_node], marker.outputs, if_node.outputs
        )
        for branch in branches.values():
            _move_exclusive_nodes(graph, branch)
    graph.opset_imports.pop(MARKER_DOMAIN, None)


def _build_branch(values: Sequence[ir.Value], name: str) -> ir.Graph:
    outputs = [ir.Value(name=f"{name}_{index}", type=v.type) for index, v in enumerate(values)]
    pairs = zip(values, outputs, strict=True)
    nodes = [ir.node("Identity", [value], outputs=[output]) for value, output in pairs]
    return ir.Graph([], outputs, nodes=nodes, name=name)


def _move_exclusive_nodes(graph: ir.Graph, branch: ir.Graph) -> None:
    """Move into `branch` each node of `graph` whose outputs only `branch` reads."""
    for node in reversed(list(graph)):
        readers = {use.node.graph for output in node.outputs for use in output.uses()}
        if readers == {branch}:
            graph.remove(node)
            branch.insert_before(branch[0], node)
