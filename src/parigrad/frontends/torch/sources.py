"""Which line and module of a PyTorch model an FX node came from."""

import functools
import itertools
import os
import re
import sys
import traceback
from typing import Any

import torch
import torch.fx.traceback

from parigrad.core.modes import PACKAGE, Source
from parigrad.core.sources import ModelSource, place_text
from parigrad.tracing.state.values import is_standard_file

_KEY = "parigrad_source"
_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in ', re.MULTILINE)
_TORCH = os.path.dirname(torch.__file__) + os.sep
_GENERATED = "<eval_with_key>", "<frozen "
_INSTALLED = f"-packages{os.sep}"
# Dynamo spells a path as the code that reaches it, such as `getattr(L['self']._modules['layers'], '0')`.
_VARIABLE = re.compile(r"^(getattr\()*[LG]\['\w+'\](\[\d+\])?")
_PLUMBING = frozenset({"_modules", "_orig_mod", "__self__"})


class WholeStackTraces(torch.overrides.TorchFunctionMode):
    """By itself, `torch.export` notes only the frames of functions that are called `forward`. Enter this mode last."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # It traces the branches of `torch.cond`, and cannot walk the stack.
            return func(*args, **(kwargs or {}))
        frames = ((frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe(1)))
        inside = itertools.takewhile(lambda pair: not pair[0].co_filename.startswith(PACKAGE), frames)
        lines = [f'  File "{code.co_filename}", line {line}, in {code.co_name}\n' for code, line in inside]
        with torch.fx.traceback.preserve_node_meta():
            torch.fx.traceback.set_stack_trace(lines[::-1])
            return func(*args, **(kwargs or {}))


def source_of(node: Any) -> Source | None:
    """PyTorch gives a backward node the stack trace of its forward node. `None` if it noted nothing."""
    meta = node.meta
    if _KEY not in meta:
        modules = meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack") or {}
        path, kind = next(reversed(modules.values()), ("", ""))
        meta[_KEY] = _source(meta.get("stack_trace") or "", path, kind, meta.get("partitioner_tag") == "is_backward")
    return meta[_KEY]


def _source(stack_trace: str, path: str, kind: type | str, is_backward: bool) -> Source | None:
    blamed, inner = _lines(stack_trace)
    if blamed is None and (code := getattr(getattr(kind, "forward", None), "__code__", None)) is not None:
        blamed = code.co_filename, code.co_firstlineno  # Dynamo notes no frame of `torch.nn`.
    if blamed is None:
        return None
    part = kind.rpartition(".")[2] if isinstance(kind, str) else kind.__name__
    if inner is not None:
        part = f"{part or 'a library'} at {place_text(*inner, '', short=True)}"
    if name := _module_name(path):
        part = f"{name} ({part})"
    if is_backward:
        part = f"the backward pass of {part}" if part else "the backward pass"
    return ModelSource(*blamed, part)


@functools.lru_cache(1024)
def _lines(stack_trace: str) -> tuple[Source | None, Source | None]:
    """The line to blame, and the line of a library that it calls, if it is the user's and does."""
    frames: list[Source] = []  # The innermost first.
    for file, line in reversed(_FRAME.findall(stack_trace)):
        if file.startswith(PACKAGE):  # What lies further out called the model, and is no part of it.
            break
        if not file.startswith(_GENERATED) and not is_standard_file(file):
            frames.append((file, int(line)))
    models = [x for x in frames if not x[0].startswith(_TORCH)]
    own = next((x for x in models if _INSTALLED not in x[0]), None)
    libraries = models if own is None else models[: models.index(own)]
    # Libraries keep their architectures in such a folder, and shared helpers and wrappers elsewhere.
    modeling = [x for x in libraries if "models" in x[0].rpartition(_INSTALLED)[2].split(os.sep)]
    library = next(iter(modeling or libraries), None)
    return (library or next(iter(frames), None), None) if own is None else (own, library)


def _module_name(path: str) -> str:
    """As in the state dict. An exported model is the first attribute of our wrapper."""
    rest, is_dynamos = _VARIABLE.subn("", path)
    if not is_dynamos:
        return path.partition(".")[2]
    return ".".join(name for name in re.findall(r"[\w-]+", rest) if name not in _PLUMBING)
