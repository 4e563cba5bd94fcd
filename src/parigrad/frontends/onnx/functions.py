"""Turns a node into a graph by its function body: the model's own, or the one that `onnx` has for the op."""

import functools
import importlib
from collections.abc import Mapping
from typing import Any

from parigrad.frontends.onnx.files import graphs_in, onnx
from parigrad.frontends.onnx.values import MAX_FOLDED

inliner = importlib.import_module("onnx.inliner")
# What the package's C++ raises for a node that it cannot make sense of.
FAILURES = (RuntimeError, ValueError, IndexError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError)
_DOMAIN = "parigrad.inlined"


class OnnxScope:
    """A model, or a function's body as a model, with its opsets and the types of its values."""

    def __init__(self, model: Any, functions: Any) -> None:
        self.model, self.functions = model, functions
        self.opsets = {domain_of(opset): opset.version for opset in model.opset_import}

    @functools.cached_property
    def types(self) -> Mapping[str, Any]:
        """Inference copies the model, so it gets one without weights, and runs only if a function body needs it."""
        whole = self.model.graph
        graph = onnx.GraphProto(node=whole.node, input=whole.input, output=whole.output, value_info=whole.value_info)
        declared = {x.name for x in whole.input}
        for tensor in whole.initializer:
            if _is_small(tensor):
                graph.initializer.append(tensor)
            elif tensor.name not in declared:
                graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        model = onnx.helper.make_model(graph, opset_imports=self.model.opset_import, functions=self.functions)
        try:
            graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
        except FAILURES:
            graph = model.graph
        types: dict[str, Any] = {}
        for part in (graph, *graphs_in(graph.node)):
            found = {x.name: onnx.helper.make_tensor_type_proto(x.data_type, x.dims) for x in part.initializer}
            found |= {x.name: x.type for x in (*part.output, *part.value_info, *part.input) if x.type.ByteSize()}
            for name, kind in found.items():  # Two branches may use one name for different things.
                types[name] = kind if types.get(name, kind) == kind else onnx.TypeProto()
        return types

    def type_of(self, name: str) -> Any:
        return self.types.get(name, onnx.TypeProto())


def _is_small(tensor: Any) -> bool:
    return tensor.data_location != onnx.TensorProto.EXTERNAL and len(tensor.raw_data) <= 8 * MAX_FOLDED


def domain_of(entry: Any) -> str:
    return "" if entry.domain == "ai.onnx" else entry.domain


def standard_body(node: Any, schema: Any, scope: OnnxScope) -> Any:
    """None if the op has none, or if its body depends on types that are not known."""
    opset = scope.opsets[domain_of(node)]

    def nearest(versions: list[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if schema.has_function:
        data = schema.get_function_with_opset_version(nearest(schema.function_opset_versions))
    elif schema.has_context_dependent_function:
        if any(name and not scope.type_of(name).tensor_type.elem_type for name in node.input):
            return None
        types = [scope.type_of(name).SerializeToString() for name in node.input]
        version = nearest(schema.context_dependent_function_opset_versions)
        data = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
    else:
        return None
    function = onnx.FunctionProto.FromString(data)
    function.attribute_proto.extend(x.default_value for x in schema.attributes.values() if x.default_value.type)
    return function if function.node else None


def inlined(node: Any, function: Any, scope: OnnxScope) -> tuple[OnnxScope, list[str], list[str]]:
    """The body with the node's attributes in place, and the names that it has for the node's inputs and outputs."""
    inputs = [name and f"input {n}" for n, name in enumerate(node.input)]
    outputs = [name and f"output {n}" for n, name in enumerate(node.output)]
    call = onnx.helper.make_node(function.name, inputs, outputs, domain=_DOMAIN)
    call.attribute.extend({x.name: x for x in (*function.attribute_proto, *node.attribute)}.values())
    body = onnx.FunctionProto(
        name=function.name, domain=_DOMAIN, input=function.input, output=function.output, node=function.node
    )
    opsets = scope.opsets | {domain_of(opset): opset.version for opset in function.opset_import} | {_DOMAIN: 1}
    body.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in opsets.items())
    graph = onnx.GraphProto(node=[call], name=function.name)
    for name, outer in zip(inputs, node.input, strict=True):
        if name:
            graph.input.append(onnx.helper.make_value_info(name, scope.type_of(outer)))
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs if name)
    model = onnx.helper.make_model(graph, opset_imports=body.opset_import, functions=[body])
    return OnnxScope(inliner.inline_local_functions(model), scope.functions), inputs, outputs
