"""Exports a PyTorch module to graphs of the ops that we have: one for each kind of call that it is given."""

import contextlib
import copy
import itertools
import pickle
import random
import warnings
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import keystr, tree_leaves_with_path

from parigrad.core import trees
from parigrad.core.classes import cached_properties_of
from parigrad.core.sizes import hint
from parigrad.frontends import namespace as pg
from parigrad.frontends.torch.aten import decompositions
from parigrad.frontends.torch.autograd_functions import cut_out_backward_passes, tracing_backward_passes
from parigrad.frontends.torch.conversion import to_torch_dtype
from parigrad.frontends.torch.gradient_stops import GradientStops
from parigrad.frontends.torch.guards import SimpleSizes, SizeGuard, size_guard
from parigrad.frontends.torch.interpreter import missing_ops
from parigrad.frontends.torch.recurrent import WholeRecurrences
from parigrad.frontends.torch.sources import WholeStackTraces
from parigrad.frontends.torch.structures import opened, replaced, taken_apart

_TRACED = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))
_PREFIX = "model."


class OutputNumber(int):
    """Stands in a result for the graph's output of this number."""


class ContainerNumber(int):
    """Stands in a result for the list, dict or object of this number among the arguments."""


class CallSignature(NamedTuple):
    """All that a graph depends on but the sizes."""

    structure: Hashable  # Of `(args, kwargs)`.
    leaves: tuple[tuple[Any, Any], ...]  # An array's dtype and number of axes, or another value's type and itself.
    training: tuple[bool, ...]  # For each of `named_modules()`.
    dtypes: tuple[Any, ...]  # For each of `named_tensors()`.
    covers_ones: bool  # Whether sizes of 1 should share the graph, as in a `Graph`, which cannot export again.


class ExportedCall(NamedTuple):
    """A source or a target is the name of a parameter or a buffer, or the number of an array among the arguments."""

    graph_module: Any
    sources: list[Any]  # For each placeholder. A constant is a tensor.
    targets: list[Any]  # For each of the first outputs, which are the new values of what the call writes to.
    rebound: list[str]  # For each of the last outputs, which the call assigns to buffers.
    result: Any  # With an `OutputNumber` for each of the outputs between.
    edits: dict[int, trees.Parts]  # The new contents of the containers among the arguments that the call changes.
    fits: SizeGuard


def named_tensors(module: Any) -> dict[str, Any]:
    """The parameters and buffers, with a tied one under each of its names."""
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


def _attributes(module: Any) -> dict[str, Any]:
    """The numbers, strings and tensors that the modules hold, other than as parameters and buffers."""
    return {
        f"{path}.{name}{keystr(keys)}".lstrip("."): leaf
        for path, owner in module.named_modules()
        for name, value in vars(owner).items()
        if name not in _MODULE_FIELDS and name not in cached_properties_of(type(owner))
        for keys, leaf in tree_leaves_with_path(value)
        if isinstance(leaf, (int, float, str, *_TRACED))
    }


def _changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """The old value of each attribute that has another now."""
    return {name: before.get(name) for name in before | after if _differs(before.get(name), after.get(name))}


def _without_weights(module: Any) -> Any:
    """A copy on the cpu. Its parameters are never written, so they take no memory."""
    held = [*module.buffers(), *(x for x in _attributes(module).values() if isinstance(x, torch.Tensor))]
    copies = {id(x): x.detach().to("cpu", copy=True) for x in held}
    for x in module.parameters():
        copies[id(x)] = torch.nn.Parameter(torch.empty(x.shape, dtype=x.dtype, device="cpu"), x.requires_grad)
    return copy.deepcopy(module, copies)


def _host_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


class _KnownBranches(torch.overrides.TorchFunctionMode):
    """`torch.export` refuses any branch on a value. This answers `if torch.rand([]) < 0`, which is LayerDrop turned
    off, and leaves the test in `torch._check_tensor_all` to the graph."""

    _draw = _comparison = None  # Each is known only until the next op, which may write to it.
    _rate = 0.0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = getattr(func, "__name__", ""), args[0] if args else types
        if name == "_is_all_true":
            torch._assert_async(first.all(), "torch._check_tensor_all was given a false value.")
            return np.True_
        if name == "__bool__" and first is self._comparison:
            if self._rate > 0:
                raise pg.TraceError(
                    f"from_torch: the model branches on a random number, as LayerDrop does at the rate {self._rate}. "
                    "Set the rate to 0 in the original, as with layerdrop=0 in its config, or use torch.compile."
                )
            return False
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_dynamo_compiling():  # The branches of `torch.cond` may change no Python state.
            return result
        is_test = name in ("lt", "__lt__") and first is self._draw and len(args) == 2 and type(args[1]) in (int, float)
        self._comparison, self._rate = (result, args[1]) if is_test else (None, 0.0)
        self._draw = result if func is torch.rand and result.ndim == 0 else None
        return result


class _FlatCall(torch.nn.Module):
    """The model as a function from tensors to tensors, so that `torch.export` need not know its containers."""

    def __init__(self, model: Any, signature: CallSignature, notes: dict[str, Any]) -> None:
        super().__init__()
        self.model = model
        self.signature, self.note = lambda: signature, notes.update  # Export copies and restores containers.

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        given, signature, outputs = iter(tensors), self.signature(), []
        leaves = [next(given) if isinstance(kind, np.dtype) else value for kind, value in signature.leaves]
        arguments = trees.unflatten(signature.structure, leaves)
        before, random_state = _attributes(self.model), _host_random_state()
        state, generator = named_tensors(self.model), torch.default_generator.get_state()
        contents = [(container, opened(container)) for container in taken_apart(arguments)[2]]
        backward_passes = tracing_backward_passes([*state.values(), *tensors])
        with (
            SimpleSizes(tensors),
            WholeRecurrences(),
            _KnownBranches(),
            GradientStops(self.model.buffers()) as stops,
            WholeStackTraces(),
            backward_passes,
        ):
            result = self.model(*arguments[0], **arguments[1])

        def numbered(output: Any) -> OutputNumber:
            stops.check_read(output)
            outputs.append(output)
            return OutputNumber(len(outputs) - 1)

        rebound = _rebound_buffers(self.model, state)
        numbers = {id(container): ContainerNumber(n) for n, (container, _) in enumerate(contents)}
        edits = {n: new for n, (container, old) in enumerate(contents) if _is_edited(old, new := opened(container))}
        result, edits = replaced((result, edits), _TRACED, numbered, numbers)
        self.note(
            result=result,
            rebound=list(rebound),
            generators=(generator, torch.default_generator.get_state()),
            assigned=_changes(before, attributes := _attributes(self.model)),
            attributes=attributes,
            draws=random_state != _host_random_state(),
            edits=edits,
        )
        return (*outputs, *rebound.values())


def _is_edited(old: Any, new: Any) -> bool:
    return old.keys != new.keys or [*map(id, old.items)] != [*map(id, new.items)]


def _rebound_buffers(model: Any, before: dict[str, Any]) -> dict[str, Any]:
    """The new values from `self.buffer = ...`, which `torch.export` would drop. It puts the old ones back."""
    changes, after = _changes(before, named_tensors(model)), dict(model.named_buffers(remove_duplicate=False))
    for name, old in changes.items():
        is_alone = sum(x is old for x in before.values()) == 1
        if not (is_alone and name in after and (after[name].shape, after[name].dtype) == (old.shape, old.dtype)):
            raise pg.TraceError(
                f"from_torch: forward replaces {name}. Only a buffer that is not tied can be assigned to, and it must "
                "keep its shape and dtype. Write in place, as with copy_."
            )
        path, _, attribute = name.rpartition(".")
        model.get_submodule(path)._buffers[attribute] = old
    return {name: after[name] for name in changes}


def _differs(old: Any, new: Any) -> bool:
    return old is not new and (isinstance(old, _TRACED) or isinstance(new, _TRACED) or old != new)


def _check_effects(notes: dict[str, Any], constants: list[Any]) -> None:
    """Refuses the effects on Python state that a graph would lose."""
    for name, old in notes["assigned"].items():
        if not isinstance(old, torch.Tensor) or any(_shares_memory(old, constant) for constant in constants):
            raise pg.TraceError(
                f"from_torch: forward assigns to {name}, which later calls would not see. Make it a buffer."
            )
    if notes["draws"]:
        raise pg.TraceError(
            "from_torch: forward draws from Python's or NumPy's random generator, so every call would repeat that "
            "draw. Draw with PyTorch, or turn that feature off, as with apply_spec_augment=False in a speech model."
        )
    if not torch.equal(*notes["generators"]):
        raise pg.TraceError("from_torch: forward seeds PyTorch's generator. Call pg.random.seed outside the model.")


def _shares_memory(a: Any, b: Any) -> bool:
    return a.untyped_storage()._cdata == b.untyped_storage()._cdata


class Exporter:
    """It keeps a copy of the module's code and settings, so later changes to the original do not reach it."""

    def __init__(self, module: Any) -> None:
        self.model = _without_weights(module)
        self._calls: dict[CallSignature, list[ExportedCall]] = {}

    def modes_after_train(self, mode: bool) -> dict[str, bool]:
        """Whether each module is training, by its name."""
        model = _without_weights(self.model)
        before = _attributes(model)
        model.train(mode)
        if changed := list(_changes(before, _attributes(model))):
            raise pg.StateError(
                f"the original's train() also changes {changed[0]}, which from_torch cannot follow. Set the mode of "
                "the original, and convert it again."
            )
        return {path: module.training for path, module in model.named_modules()}

    def exported(self, signature: CallSignature, shapes: Sequence[tuple[int, ...]]) -> ExportedCall:
        known, sizes = self._calls.setdefault(signature, []), list(itertools.chain(*shapes))
        if (call := next((call for call in known if call.fits(sizes)), None)) is None:
            known.append(call := self._export(signature, [tuple(map(hint, shape)) for shape in shapes]))
            if not call.fits(sizes):  # Under `compile`, this also guards the run-time sizes.
                raise pg.ShapeError(
                    f"from_torch: PyTorch's graph does not hold for the shapes {shapes}. The model's code may need the "
                    "very value of a size, as `range` and `torch.linspace` do. In a Graph, give that axis a fixed size."
                )
        return call

    def _model_for(self, signature: CallSignature) -> Any:
        """A new copy each time, since tracing may leave its own values in it."""
        model = _without_weights(self.model)
        for module, training in zip(model.modules(), signature.training, strict=True):
            module.training = training
        for tensor, dtype in zip(named_tensors(model).values(), signature.dtypes, strict=True):
            if tensor.dtype != to_torch_dtype(dtype):
                tensor.data = torch.empty_like(tensor, dtype=to_torch_dtype(dtype))
        return model

    def _export(self, signature: CallSignature, shapes: list[tuple[int, ...]]) -> ExportedCall:
        dtypes = [to_torch_dtype(kind) for kind, _ in signature.leaves if isinstance(kind, np.dtype)]
        examples = tuple(torch.zeros(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True))
        try:
            with torch.fx.experimental._config.patch(backed_size_oblivious=signature.covers_ones):
                return self._traced(signature, examples, torch.export.Dim.AUTO)
        except Exception:  # Some code takes only plain integers as sizes. It gets a graph for each.
            pass
        try:
            return self._traced(signature, examples, torch.export.Dim.STATIC, may_settle=not any(self._calls.values()))
        except pg.Error:
            raise
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise pg.TraceError(
                f"from_torch: torch.export cannot trace {type(self.model).__name__} on the shapes {shapes}: {reason} "
                "Check that the original takes these arguments. If its code branches on values, use torch.compile."
            ) from error

    def _traced(
        self, signature: CallSignature, examples: tuple[Any, ...], size: Any, may_settle: bool = False
    ) -> ExportedCall:
        notes: dict[str, Any] = {}
        state = named_tensors(model := self._model_for(signature))
        axes = tuple([size if n > 1 else torch.export.Dim.STATIC for n in x.shape] for x in examples)
        sizes = {"tensors": axes} if examples else None
        with warnings.catch_warnings(), torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng([]):
            torch.rand((), device="cpu")  # So that any seeding in `forward` changes the generator's state.
            warnings.simplefilter("ignore", FutureWarning)  # PyTorch warns of its own use of pytrees.
            warnings.filterwarnings("ignore", "The tensor attribute")  # `_check_effects` judges those.
            flat = _FlatCall(model, signature, notes)
            program = torch.export.export(flat, examples, dynamic_shapes=sizes, strict=False)
            program = _decomposed(program)
        cut_out_backward_passes(program.graph_module)
        if missing := missing_ops(program.graph_module):
            raise pg.ArgumentError(
                f"from_torch: parigrad lacks the ops {', '.join(missing)}. Write those steps with others, or use "
                "torch.compile, which leaves them to PyTorch."
            )
        specs = program.graph_signature.input_specs
        arguments = {spec.arg.name: n for n, spec in enumerate(x for x in specs if x.kind is InputKind.USER_INPUT)}
        sources = [arguments[x.arg.name] if x.arg.name in arguments else _source(program, x, state) for x in specs]
        if may_settle and (settled := self._settled(signature, examples, notes, program.graph_module.code, sources)):
            return settled
        _check_effects(notes, [source for source in sources if isinstance(source, torch.Tensor)])
        writes = [spec for spec in program.graph_signature.output_specs if spec.kind is not OutputKind.USER_OUTPUT]
        targets = [arguments.get(spec.target, str(spec.target).removeprefix(_PREFIX)) for spec in writes]
        if lost := [target for target in targets if isinstance(target, str) and target not in state]:
            raise pg.TraceError(f"from_torch: forward writes to {lost[0]}, which is not a buffer. Make it one.")
        inputs = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in arguments]
        fits = size_guard([n for x in inputs for n in x.shape], [n for x in examples for n in x.shape])
        return ExportedCall(
            program.graph_module, sources, targets, notes["rebound"], notes["result"], notes["edits"], fits
        )

    def _settled(
        self, signature: CallSignature, examples: tuple[Any, ...], notes: dict[str, Any], code: str, sources: list[Any]
    ) -> ExportedCall | None:
        """Keeps the numbers that the example's call assigns, as Swin's does, if a second call does the same work."""
        numbers = {name: notes["attributes"].get(name) for name in notes["assigned"]}
        if not numbers or any(type(x) not in (bool, int, float) or "[" in name for name, x in numbers.items()):
            return None
        earlier, self.model = self.model, _without_weights(self.model)
        for name, number in numbers.items():
            path, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(path), attribute, number)
        with contextlib.suppress(pg.TraceError):
            again = self._traced(signature, examples, torch.export.Dim.STATIC)
            pairs = zip(again.sources, sources, strict=False)
            if again.graph_module.code == code and all(
                torch.equal(a, b) if torch.is_tensor(a) else a == b for a, b in pairs
            ):
                return again
        self.model = earlier
        return None


def _source(program: Any, spec: Any, state: dict[str, Any]) -> Any:
    if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
        return spec.target.removeprefix(_PREFIX)
    if spec.kind is not InputKind.CONSTANT_TENSOR:
        raise pg.TraceError(f"from_torch cannot convert the {spec.kind.name.lower()} {spec.arg.name}. Use tensors.")
    constant = program.constants[spec.target]
    for name, tensor in state.items():  # A plain list may hold a parameter too.
        if _shares_memory(constant, tensor):
            if (constant.shape, constant.stride()) != (tensor.shape, tensor.stride()):
                raise pg.TraceError(f"from_torch: the model keeps a view of {name}. Take the view in forward.")
            return name
    return constant


def _decomposed(program: Any) -> Any:
    """PyTorch's Python form of `nll_loss` asks whether there are any rows, which a mask leaves open."""
    table, known, op = decompositions(), torch._decomp.decomposition_table, torch.ops.aten.nll_loss.default
    hidden = {op: known.pop(op)} if op in known else {}
    try:
        return program.run_decompositions(table)
    finally:
        known.update(hidden)
