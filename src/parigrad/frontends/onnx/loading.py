"""Makes a program of a model's nodes, and refuses all that we lack in one message."""

import typing
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from parigrad.core.dtypes import DType, is_float
from parigrad.core.errors import ArgumentError
from parigrad.core.sources import ModelSource
from parigrad.frontends.onnx import functions
from parigrad.frontends.onnx.files import OnnxFile, onnx
from parigrad.frontends.onnx.functions import OnnxScope, domain_of
from parigrad.frontends.onnx.program import OnnxProgram, OnnxStep
from parigrad.frontends.onnx.rewrites import join_log_sum_exps
from parigrad.frontends.onnx.rules.table import RULES, OnnxRule, required_type
from parigrad.frontends.onnx.values import DTYPES, MAX_FOLDED

OLDEST_OPSET, NEWEST_OPSET = 11, 29  # The rules were checked against the ops of these, and a later one may change any.
_NARROW_INTEGERS = {21: np.uint8, 22: np.int8, 25: np.uint8, 26: np.int8}  # Of 4 and 2 bits, as we hold them.
_LITERALS = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}
_OF_SHAPES = ("Shape", "Size", "SequenceLength")


class OnnxTensor(NamedTuple):
    name: str
    values: np.ndarray
    role: Literal["parameter", "buffer", "constant"]


def _type_name(number: int) -> str:
    known = number in onnx.TensorProto.DataType.values()
    return onnx.TensorProto.DataType.Name(number).lower() if known else f"number {number}"


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_plain, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _allows(annotation: Any, value: Any) -> bool:
    origin, options = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Sequence:
        return all(_allows(options[0], item) for item in value)
    return origin is not Literal or value in options


def _name(node: Any) -> str:
    return node.name or next(filter(None, node.output), "")


def _nodes_in(nodes: Any) -> list[Any]:
    return [*nodes, *(node for graph in functions.graphs_in(nodes) for node in graph.node)]


def _present(names: Sequence[str]) -> list[str]:
    """Without those at the end that were left out."""
    return list(names[: max((n + 1 for n, name in enumerate(names) if name), default=0)])


class OnnxLoader:
    def __init__(self, file: OnnxFile) -> None:
        self.file, model = file, file.model
        self.stored: list[OnnxTensor] = []
        self._lacking: dict[str, list[str]] = {}  # The nodes or values that need each thing.
        self._functions = {(x.domain, x.name, x.overload): x for x in model.functions}
        self._calls: list[Any] = []  # The nodes whose function bodies are being loaded.
        self._around: list[str] = []  # The full label of each function or subgraph that is being loaded.
        self.program = self._graph(model.graph, OnnxScope(model, model.functions), set())
        if self._lacking:
            lines = [
                f"  {what}, in {where[0]}" + (f" and {len(where) - 1} more" if where[1:] else "")
                for what, where in self._lacking.items()
            ]
            raise ArgumentError(
                f"{file.name} needs what parigrad does not support:\n" + "\n".join(lines) + "\nExport the model without"
                f" these, for an opset from {OLDEST_OPSET} to {NEWEST_OPSET}, and with no runtime's own optimizations."
            )

    def _refuse(self, what: str, where: str) -> None:
        self._lacking.setdefault(what, []).append(where)

    def _label(self, node: Any) -> str:
        return f"its {node.op_type}" if self._is_in_standard_body() else f"node {_name(node)!r} ({node.op_type})"

    def _is_in_standard_body(self) -> bool:
        return any((x.domain, x.op_type, x.overload) not in self._functions for x in self._calls)

    def _full_label(self, node: Any) -> str:
        """The nodes of a body that the `onnx` package has for an op are not in the user's file, so that op is named."""
        if self._is_in_standard_body():
            return self._around[-1]
        return " in ".join([self._label(node), *self._around[-1:]])

    def _source(self, node: Any) -> ModelSource:
        return ModelSource(self.file.name, 0, self._full_label(node))

    def _subgraph(self, node: Any, attribute: Any, scope: OnnxScope, known: set[str]) -> OnnxProgram:
        label = self._full_label(node)
        self._around.append(label if self._is_in_standard_body() else f"the {attribute.name} of {label}")
        program = self._graph(attribute.g, scope, known)
        self._around.pop()
        return program

    def _place(self, node: Any) -> str:
        return f"node {_name(self._calls[0] if self._calls else node)!r}"

    def _tensor(self, tensor: Any, where: str, may_be_narrow: bool = False) -> np.ndarray:
        if may_be_narrow and tensor.data_type in _NARROW_INTEGERS:
            return self.file.values(tensor).astype(_NARROW_INTEGERS[tensor.data_type])
        if tensor.data_type not in DTYPES:
            self._refuse(f"the dtype {_type_name(tensor.data_type)}", where)
            return np.zeros(())
        return self.file.values(tensor).view(DTYPES[tensor.data_type])

    def _check_text(self, *names: str | bytes) -> None:
        if any(isinstance(name, bytes) for name in names):
            raise self.file.damaged("a name in it is not UTF-8")

    def _check_type(self, value: Any, is_inner: bool) -> None:
        """A sequence may pass between a model's graphs, but not into or out of the model."""
        declared = (
            value.type.sequence_type.elem_type if is_inner and value.type.HasField("sequence_type") else value.type
        )
        kind = declared.WhichOneof("value")
        if kind not in (None, "tensor_type"):
            self._refuse(f"values of {kind.replace('_', ' ')}", repr(value.name))
        elif (number := declared.tensor_type.elem_type) and number not in DTYPES:
            self._refuse(f"the dtype {_type_name(number)}", repr(value.name))

    def _graph(self, graph: Any, scope: OnnxScope, outer: set[str]) -> OnnxProgram:
        program = OnnxProgram([x.name for x in graph.input], [x.name for x in graph.output])
        self._check_text(*program.inputs, *(x.name for x in graph.initializer))
        for value in (*graph.input, *graph.output):
            self._check_type(value, is_inner=bool(self._around))
        for sparse in graph.sparse_initializer:
            self._refuse("sparse initializers", repr(sparse.values.name))
        uses: dict[str, set[tuple[str, int]]] = {}
        for part in (graph, *functions.graphs_in(graph.node)):
            for node in part.node:
                for position, name in enumerate(node.input):
                    uses.setdefault(name, set()).add((node.op_type, position))
        initializers = {}
        for tensor in graph.initializer:
            is_dequantized = all(op == "DequantizeLinear" for op, _ in uses.get(tensor.name, ()))
            initializers[tensor.name] = self._tensor(tensor, repr(tensor.name), is_dequantized)
        known = outer | {"", *program.inputs, *initializers, *(x.values.name for x in graph.sparse_initializer)}
        literals = {}
        for node in graph.node:
            if missing := [name for name in node.input if name not in known]:
                raise self.file.damaged(f"{self._place(node)} reads {missing[0]!r}, which nothing before it makes")
            if node.op_type == "Constant" and not domain_of(node) and len(node.attribute) == len(node.output) == 1:
                literals[node.output[0]] = self._literal(node)
            elif (step := self._step(node, scope, known)) is not None:
                program.steps.append(step)
            known.update(node.output)
        if missing := [name for name in program.outputs if not name or name not in known]:
            raise self.file.damaged(f"nothing makes the output {missing[0]!r}")
        large = {name for name, values in (initializers | literals).items() if values.size > MAX_FOLDED}
        given = set() if self._calls else {name for name in program.inputs if name not in initializers}
        join_log_sum_exps(program.steps)
        program.note_last_uses()
        program.reads = _read_on_host(program.steps, given | large)
        for name, values in (initializers | literals).items():
            role = _role(values, uses.get(name, set())) if name in initializers else "constant"
            if values.size <= MAX_FOLDED and (name in program.reads or role == "constant"):
                program.constants[name] = values
            else:
                program.stored[name] = len(self.stored)
                self.stored.append(OnnxTensor(name, values, role))
        return program

    def _literal(self, node: Any) -> np.ndarray:
        (attribute,) = node.attribute
        if attribute.name == "value":
            return self._tensor(attribute.t, self._place(node))
        if attribute.name in _LITERALS:
            return np.array(onnx.helper.get_attribute_value(attribute), _LITERALS[attribute.name])
        self._refuse(f"the attribute {attribute.name} of Constant", self._place(node))
        return np.zeros(())

    def _step(self, node: Any, scope: OnnxScope, known: set[str]) -> OnnxStep | None:
        domain = domain_of(node)
        self._check_text(node.op_type, domain, *(x.name for x in node.attribute))
        name = f"{domain}.{node.op_type}" if domain else node.op_type
        if (function := self._functions.get((node.domain, node.op_type, node.overload))) is not None:
            return self._call(node, function, scope)
        if domain not in scope.opsets:
            raise self.file.damaged(f"{self._place(node)} is of the domain {domain!r}, for which it names no opset")
        graphs = {x.name: self._subgraph(node, x, scope, known) for x in node.attribute if x.HasField("g")}
        rule, opset = RULES.get(name), scope.opsets[domain]
        schema = (
            onnx.defs.get_schema(node.op_type, opset, domain) if onnx.defs.has(node.op_type, opset, domain) else None
        )
        if schema is None and (rule is None or not domain):
            lacking = [f"the op {name}"]
        elif not domain and not _is_supported(schema, opset):
            lacking = [f"the op {name} of opset {opset}"]
        else:
            lacking = [] if schema is None else self._check_form(node, name, schema)
        if not lacking:
            lacking = [f"the op {name}"]
            if rule is not None:
                attributes, lacking = self._attributes(node, name, rule, schema)
                if not lacking:
                    inputs, outputs = _present(node.input), list(node.output)
                    return OnnxStep(self._label(node), self._source(node), rule, inputs, outputs, attributes, graphs)
            if schema is not None and not any(what.startswith("the dtype") for what in lacking):
                try:
                    function = functions.standard_body(node, schema, scope)
                except functions.FAILURES:
                    function = None
                if function is not None:
                    return self._call(node, function, scope)
                if rule is None and schema.has_context_dependent_function:
                    lacking = [f"the op {name} with these attributes, or on inputs of unknown type"]
        for what in lacking:
            self._refuse(what, self._place(node))
        return None

    def _check_form(self, node: Any, name: str, schema: Any) -> list[str]:
        """Gives the attributes that the op does not have."""
        given, required = {x.name: x for x in node.attribute}, onnx.defs.OpSchema.FormalParameterOption.Single
        fits = schema.min_input <= len(node.input) <= schema.max_input and 0 < len(node.output) <= schema.max_output
        if not fits or any(not x and y.option == required for x, y in zip(node.input, schema.inputs, strict=False)):
            raise self.file.damaged(f"{self._place(node)} has the wrong number of inputs or outputs for {name}")
        for key, declared in schema.attributes.items():
            if given[key].type != int(declared.type) if key in given else declared.required:
                raise self.file.damaged(f"the attribute {key} of {self._place(node)} is missing or of the wrong type")
        return [f"the attribute {key} of {name}" for key in given if key not in schema.attributes]

    def _attributes(self, node: Any, name: str, rule: OnnxRule, schema: Any) -> tuple[dict[str, Any], list[str]]:
        """The rule's keyword arguments, and what it lacks."""
        attributes: dict[str, Any] = {}
        lacking, outputs = [], len(_present(node.output))
        for attribute in node.attribute:
            key, value = attribute.name, _plain(onnx.helper.get_attribute_value(attribute))
            if attribute.HasField("g") or _has_no_effect(node, key):
                continue
            if key not in rule.parameters or (schema is None and key in list(rule.parameters)[: len(rule.converters)]):
                lacking.append(f"the attribute {key} of {name}")
                continue
            annotation = required_type(rule.parameters[key].annotation)
            if annotation is DType:
                if value in DTYPES:
                    attributes[key] = DTYPES[value]
                elif value or rule.parameters[key].default is not None:  # A zero asks for the default.
                    lacking.append(f"the dtype {_type_name(value)}")
            elif _allows(annotation, value):
                attributes[key] = self._tensor(value, self._place(node)) if attribute.HasField("t") else value
            else:
                lacking.append(f"{name} with {key}={value!r}")
        inputs = [x for x in rule.parameters.values() if x.kind is not x.KEYWORD_ONLY]
        for n, given in enumerate(() if rule.is_variadic else node.input):
            if given and (n >= len(inputs) or inputs[n].annotation is None):
                lacking.append(f"input {n} of {name}")
        if rule.outputs is not None and outputs > rule.outputs:
            lacking.append(f"{name} with {outputs} outputs")
        if _is_disputed(name, attributes):
            lacking.append(f"{name} with dilations, ceil_mode and count_include_pad together")
        context = {"outputs": len(node.output) if rule.outputs is None else outputs}
        context |= {} if schema is None else {"version": schema.since_version}
        attributes |= {key: value for key, value in context.items() if key in rule.parameters}
        if schema is None and not lacking:
            needed = [x for x in rule.parameters.values() if x.default is x.empty and x.name not in attributes]
            if any(x not in inputs[: len(_present(node.input))] for x in needed):
                raise self.file.damaged(f"{self._place(node)} lacks an input or an attribute that {name} needs")
        return attributes, lacking

    def _call(self, node: Any, function: Any, scope: OnnxScope) -> OnnxStep:
        if any((x.domain, x.op_type, x.overload) == (node.domain, node.op_type, node.overload) for x in self._calls):
            raise self.file.damaged(f"the function {node.op_type} calls itself")
        declared = {*function.attribute, *(x.name for x in function.attribute_proto)}
        if (node.domain, node.op_type, node.overload) in self._functions:
            for key in (x.name for x in node.attribute if x.name not in declared):
                self._refuse(f"the attribute {key} of {node.op_type}", self._place(node))
        try:
            body, inputs, outputs = functions.inlined(node, function, scope)
        except functions.FAILURES as error:
            raise self.file.damaged(f"{self._place(node)} does not fit its function: {error}") from None
        for renamed, original in zip(_nodes_in(body.model.graph.node), _nodes_in(function.node), strict=False):
            self._check_text(_name(original))
            renamed.name = _name(original)
        self._around.append(self._full_label(node))
        self._calls.append(node)
        program = self._graph(body.model.graph, body, set())
        del self._calls[-1], self._around[-1]
        program.inputs, program.outputs = inputs, outputs
        return OnnxStep(self._label(node), self._source(node), program, list(node.input), list(node.output))


def _is_supported(schema: Any, opset: int) -> bool:
    """An older model may still use an op that did not change up to the oldest opset."""
    if opset < OLDEST_OPSET:
        return schema.since_version == onnx.defs.get_schema(schema.name, OLDEST_OPSET).since_version
    return schema.since_version <= NEWEST_OPSET and opset <= onnx.defs.onnx_opset_version()


def _has_no_effect(node: Any, key: str) -> bool:
    """A `Dropout` that has no training mode passes its input on."""
    return node.op_type == "Dropout" and key in ("seed", "ratio") and len(_present(node.input)) < 3


def _is_disputed(name: str, attributes: dict[str, Any]) -> bool:
    """ONNX's tests count the taps that overhang the padding here, and ONNX Runtime does not."""
    is_dilated = any(n > 1 for n in attributes.get("dilations", ()))
    return (
        name == "AveragePool" and is_dilated and attributes.get("ceil_mode") == attributes.get("count_include_pad") == 1
    )


def _read_on_host(steps: Sequence[OnnxStep], on_device: set[str]) -> set[str]:
    """The values that decide shapes, axes and the like, and those that the host computes them from."""
    for step in steps:
        if getattr(step.action, "name", "") not in _OF_SHAPES and not on_device.isdisjoint(step.inputs):
            on_device.update(filter(None, step.outputs))
    reads: set[str] = set()
    for step in reversed(steps):
        if isinstance(step.action, OnnxProgram):
            reads.update(x for x, y in zip(step.inputs, step.action.inputs, strict=True) if y in step.action.reads)
        else:
            reads.update(step.inputs[n] for n in step.action.reads if n < len(step.inputs))
            reads.update(*(graph.reads for graph in step.graphs.values()))
            is_needed = any(name and name in reads and name not in on_device for name in step.outputs)
            if is_needed and step.action.name not in _OF_SHAPES:
                reads.update(step.inputs)
    return reads


def _role(values: np.ndarray, uses: set[tuple[str, int]]) -> Literal["parameter", "buffer", "constant"]:
    if not is_float(values.dtype) or values.dtype.itemsize == 1:
        return "constant" if values.size <= MAX_FOLDED else "buffer"
    if uses == {("Pow", 1)} and values.size == 1:  # Its gradient would be NaN for any negative base.
        return "constant"
    return "buffer" if uses and uses <= {("BatchNormalization", 3), ("BatchNormalization", 4)} else "parameter"
