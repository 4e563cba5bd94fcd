"""Draws architectures from transformers and timm at random, and compares parigrad with PyTorch on each.

    python scripts/torch_architectures.py --seed 0 --count 20 --jobs 8
    python scripts/torch_architectures.py bert vit timm/resnet

Each is built small with seeded weights. Its outputs and gradients are compared at three input sizes, through
`pg.from_torch` and through `torch.compile`, where an op that is left to PyTorch is a failure. A draw counts only if it
can be built small, runs in PyTorch, and is accepted by `torch.export`. None of that depends on parigrad.
"""

import argparse
import contextlib
import copy
import dataclasses
import io
import itertools
import logging
import multiprocessing
import os
import re
import sys
import textwrap
import time
import traceback
import warnings
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.utils._pytree import tree_leaves

import parigrad as pg
from parigrad.frontends.torch.backend import FallbackWarning, compile_graph

sys.path.insert(0, str(Path(__file__).parents[1]))
from scripts.small_models import FAMILIES, drawn, family_of, small_model, tensors_in

TOLERANCE = 1e-3  # Of the largest value in an output, or in a gradient.
# What autograd may hold of a compiled model. AOTAutograd takes views and writes to inputs outside the graphs.
NOT_EAGER = re.compile(
    "AccumulateGrad|(CompiledFunction|Alias|AsStrided|(Unsafe)?View|ReshapeAlias|T|Transpose|Permute|Select|Slice|"
    "Expand|Squeeze|Unsqueeze|Split|SplitWithSizes|Unbind|Copy)Backward|CopySlices"
)


def weighted_sum(outputs, weights):
    return sum((outputs[n] * weight).sum() for n, weight in weights.items())


def results_of(model, outputs, weights):
    """The outputs, and the gradient of each parameter, in NumPy."""
    model.zero_grad()
    weighted_sum(outputs, {n: x.to(outputs[n].device) for n, x in weights.items()}).backward()
    grads = {
        k: torch.zeros_like(x) if x.grad is None else x.grad for k, x in model.named_parameters() if x.requires_grad
    }
    return [x.detach().cpu().numpy() for x in outputs], {name: x.cpu().numpy() for name, x in grads.items()}


def through_from_torch(model, example, device):
    with pg.default_device(device):
        converted = pg.from_torch(model, **example)

    def loss(converted, inputs, weights):
        outputs = [x for x in tree_leaves(converted(**inputs)) if isinstance(x, pg.Array)]
        return weighted_sum(outputs, {n: pg.asarray(x.numpy(), device=device) for n, x in weights.items()}), outputs

    def run(inputs, weights):
        grads, outputs = pg.grad(loss, has_aux=True)(converted, inputs, weights)
        pg.eval(grads, outputs)
        return [x.numpy() for x in outputs], {name: x.numpy() for name, x in grads.items()}

    return run


def eager_steps(outputs):
    """The differentiable ops that Dynamo left out of its graphs, as it does around code that it cannot trace."""
    waiting, seen = [x.grad_fn for x in outputs], {None}
    while waiting:
        if (step := waiting.pop()) not in seen:
            seen.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
    return sorted({name for step in seen - {None} if not NOT_EAGER.match(name := type(step).__name__)})


def through_compile(model, example, device):
    torch._dynamo.reset()
    home = "cuda" if device == "cuda" else "cpu"
    model = copy.deepcopy(model).to(home)
    compiled = torch.compile(model, backend=compile_graph, options=None if device == home else {"device": device})

    def run(inputs, weights):
        inputs = {name: x.to(home, copy=True) for name, x in inputs.items()}
        for images in (x for x in inputs.values() if x.ndim == 4):
            # With symbols for an image's sides, Dynamo takes many minutes over some models, whatever the back end.
            torch._dynamo.mark_static(images, [2, 3])
        with (
            warnings.catch_warnings(),
            torch._dynamo.config.patch(recompile_limit=64, fail_on_recompile_limit_hit=True),
        ):
            warnings.simplefilter("error", FallbackWarning)
            outputs = tensors_in(compiled(**inputs))
            assert not (eager := eager_steps(outputs)), f"Dynamo left {', '.join(eager)} to PyTorch"
            return results_of(model, outputs, weights)

    return run


ROUTES = {"from_torch": through_from_torch, "compile": through_compile}


def relative_error(actual, expected, floor=1e-30):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), "a result has another shape or dtype"
    return np.abs(actual * 1.0 - expected).max(initial=0) / np.abs(expected * 1.0).max(initial=floor)


def errors_of(run, model, inputs):
    """The error of each output and gradient that `run` gives, as a share of that array's largest value."""
    outputs, generator = tensors_in(model(**inputs)), torch.Generator().manual_seed(0)
    weights = {n: torch.randn(x.shape, generator=generator) for n, x in enumerate(outputs) if x.requires_grad}
    (expected, wanted), (outputs, grads) = results_of(model, outputs, weights), run(inputs, weights)
    assert grads.keys() == wanted.keys(), "the parameters differ"
    errors = {("output", n): relative_error(*pair) for n, pair in enumerate(zip(outputs, expected, strict=True))}
    # Some gradients, such as that of the keys' bias, are zero but for rounding.
    floor = 1e-3 * max(np.abs(x).max(initial=1e-30) for x in wanted.values())
    return errors | {("gradient", name): relative_error(grads[name], x, floor) for name, x in wanted.items()}


def largest(errors):
    return [np.max([error for key, error in errors.items() if key[0] == kind]) for kind in ("output", "gradient")]


@torch.random.fork_rng([])
def sensitivity(model, inputs):
    """How far PyTorch's own outputs and gradients move when its weights change in their last bit."""
    nudged = copy.deepcopy(model)
    for x in nudged.parameters():
        x.detach().mul_(1 + 1e-7 * torch.randn_like(x))
    return largest(
        errors_of(lambda _, weights: results_of(nudged, tensors_in(nudged(**inputs)), weights), model, inputs)
    )


def compare(model, samples, route, device="cpu"):
    """The largest errors of an output and of a gradient."""
    run, worst = ROUTES[route](model, samples[0], device), [0, 0]
    for inputs in samples:
        for (kind, name), error in (errors := errors_of(run, model, inputs)).items():
            assert error <= TOLERANCE, (
                f"{kind} {name} is off by {error:.2g} at {[tuple(x.shape) for x in inputs.values()]}. The last bit of "
                f"the weights moves PyTorch's own results by {max(sensitivity(model, inputs)):.2g}."
            )
        worst = np.maximum(worst, largest(errors))
    return worst


def first_line(error):
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"


def short_traceback(error):
    error = getattr(error, "inner_exception", error)  # Dynamo wraps what a back end raises.
    frames = traceback.extract_tb(error.__traceback__)
    frames = [x for x in frames[:-3] if f"parigrad{os.sep}frontends" in x.filename][-3:] + frames[-3:]
    lines = [f"{Path(*Path(x.filename).parts[-3:])}:{x.lineno} {x.line}" for x in frames]
    return textwrap.indent("\n".join([*lines, f"{type(error).__name__}: {str(error).strip():.900}"]), " " * 8)


def examine(name, options, pipe):
    """Sends why the draw does not count, or `None`, and then whether each route passed, with a report."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    logging.disable(logging.ERROR)
    stage = "not built"
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # Refused graphs are printed.
            model, samples = small_model(name)
            stage = "not exported"
            torch.export.export(copy.deepcopy(model), (), samples[0], strict=False)
    except Exception as error:
        pipe.send(f"{stage}: {first_line(error)}")
        return
    pipe.send(None)
    for route in options.routes:
        start = time.monotonic()
        try:
            errors = compare(model, samples, route, options.device)
            pipe.send((True, f"{route} {errors[0]:.0e} {errors[1]:.0e} in {time.monotonic() - start:.0f} s"))
        except Exception as error:
            pipe.send((False, f"\n    {route} failed:\n{short_traceback(error)}\n   "))


@dataclasses.dataclass
class Job:
    title: str
    process: multiprocessing.Process
    deadline: float
    messages: list = dataclasses.field(default_factory=list)

    def verdict(self, routes):
        """Once a draw counts, a crash or the time limit is a failure."""
        ending = "ran out of time" if time.monotonic() > self.deadline else f"ended with {self.process.exitcode}"
        if (reason := self.messages[0] if self.messages else f"not built: it {ending}") is not None:
            return reason.split(": ", 1)
        reports = self.messages[1:]
        reports += [(False, f"{route} {ending}") for route in routes[len(reports) :]][:1]
        return "passed" if all(passed for passed, _ in reports) else "FAILED", "  ".join(text for _, text in reports)


def run_all(draws, options):
    """Yields results as they come. Which draws are run does not depend on the number of jobs."""
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", PARIGRAD_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    context = multiprocessing.get_context("forkserver" if options.device == "cpu" and os.name == "posix" else "spawn")
    context.set_forkserver_preload(["torch._dynamo", "transformers.modeling_utils", "timm"])
    jobs, counted = {}, 0
    while True:
        for number, (family, name) in itertools.islice(draws, min(options.jobs, options.count - counted) - len(jobs)):
            ours, theirs = context.Pipe(duplex=False)
            (process := context.Process(target=examine, args=(name, options, theirs), daemon=True)).start()
            theirs.close()
            jobs[ours] = Job(f"{number:3} {family!s:10} {name:28}", process, time.monotonic() + options.limit)
        if not jobs:
            return
        ready = wait(jobs, timeout=1)
        for pipe, job in list(jobs.items()):
            if pipe in ready:
                with contextlib.suppress(EOFError):
                    job.messages.append(pipe.recv())
                    continue
            elif time.monotonic() < job.deadline:
                continue
            job.process.kill()
            job.process.join()
            outcome, report = jobs.pop(pipe).verdict(options.routes)
            counted += outcome in ("passed", "FAILED")
            yield job.title, outcome, report


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="architectures to run, instead of a draw")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--skip", type=int, default=0, help="how many draws to pass over first")
    parser.add_argument("--count", type=int, help="how many that count to run (20)")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=list(ROUTES))
    parser.add_argument("--device", choices=("cpu", "cuda", "webgpu"), default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes at once, of one thread each")
    parser.add_argument("--limit", type=float, default=600, help="seconds for each architecture")
    options = parser.parse_args()
    options.count = options.count or len(options.names) or 20
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    draws = [(family_of(name), name) for name in options.names] or drawn(options.seed, options.families)
    totals = Counter()
    for title, outcome, report in run_all(itertools.islice(enumerate(draws), options.skip, None), options):
        print(title, outcome, report, flush=True)
        totals[outcome] += 1
    print(dict(totals), f"Go on with --skip {options.skip + totals.total()}.")
    return bool(totals["FAILED"])


if __name__ == "__main__":
    raise SystemExit(main())
