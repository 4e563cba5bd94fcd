"""Runs PyTorch's own float32 OpInfo samples through `torch.compile` with our back end, and compares with eager PyTorch.

python scripts/torch_opinfo.py [--samples 5] [--grad] [--part 0/2] [OP ...]

It needs torch and expecttest, and exits with 1 if any result is wrong.
"""

import argparse
import itertools
import logging
import sys
import warnings
from collections import Counter

import torch
from torch.testing._internal import common_methods_invocations as opinfo
from torch.utils._pytree import tree_leaves, tree_map_only

import parigrad as pg
from parigrad.frontends.torch.backend import compile_graph, fallbacks

OURS, PARTLY, UNCAPTURED, RAISED, WRONG = "on our ops alone", "with PyTorch's ops", "not captured", "raised", "WRONG"
TOLERANCE = {"rtol": 1e-4, "atol": 1e-4, "equal_nan": True}  # The samples reach 9, and are summed in another order.


def name_of(op):
    return f"{op.name}.{op.variant_test_name}" if op.variant_test_name else op.name


def results(function, sample, with_gradients):
    """The outputs, the inputs as they are afterwards, and the gradients."""

    def fresh(x):
        if x.layout != torch.strided:
            return x
        with torch.no_grad():
            copy = torch.empty(0, dtype=x.dtype).set_(
                x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride()
            )
        return copy.requires_grad_(x.requires_grad)

    args, kwargs = tree_map_only(torch.Tensor, fresh, ((sample.input, *sample.args), sample.kwargs))
    inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    outputs = [x for x in tree_leaves(function(*args, **kwargs)) if x is not None]
    ends = [x for x in outputs if isinstance(x, torch.Tensor) and x.requires_grad]
    if not (with_gradients and ends):
        return outputs + inputs
    seeds = [torch.linspace(-1, 2, x.numel()).reshape(x.shape).to(x.dtype) for x in ends]
    gradients = torch.autograd.grad(ends, [x for x in inputs if x.requires_grad], seeds, materialize_grads=True)
    return outputs + inputs + list(gradients)


def difference(actual, expected, has_values):
    try:
        if has_values:
            torch.testing.assert_close(actual, expected, **TOLERANCE)
        else:
            assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected], "the types differ"
    except AssertionError as error:
        return " ".join(str(error).split())
    return None


def outcome(op, sample, with_gradients):
    def call(*args, **kwargs):
        return function(*args, **kwargs)

    def backend(module, inputs):
        captured.append(module)
        return compile_graph(module, inputs)

    function, captured = op.get_op(), []
    state = torch.get_rng_state()
    try:
        expected = results(call, sample, with_gradients)
    except RuntimeError as error:  # Some gradients, such as those of eigenvectors, exist only for some losses.
        return "refused by eager PyTorch", " ".join(str(error).split())
    # Of random numbers and of memory that was never written, only the shapes and dtypes can be compared.
    has_values = torch.equal(state, torch.get_rng_state()) and "empty" not in op.name
    torch._dynamo.reset()
    fallbacks.clear()
    host_steps = pg.stats().host_fallbacks
    try:
        actual = results(torch.compile(call, backend=backend), sample, with_gradients)
    except Exception as error:
        return RAISED, " ".join(str(error).split())
    if (found := difference(actual, expected, has_values)) is not None:
        return WRONG, found
    if fallbacks:
        return PARTLY, " ".join(fallbacks)
    if pg.stats().host_fallbacks > host_steps:
        return "with NumPy on the host", ""
    is_whole = captured and not torch._dynamo.utils.counters["graph_break"]
    return OURS if is_whole else UNCAPTURED, ""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ops", nargs="*", help="by default, all")
    parser.add_argument("--samples", type=int, default=5, help="for each op")
    parser.add_argument("--grad", action="store_true", help="compare gradients too")
    parser.add_argument("--part", default="0/1", help="I/N takes every Nth op, from the Ith on")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    opinfo.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)  # Seeding would break the graph.
    first, step = map(int, options.part.split("/"))
    ops = [op for op in opinfo.op_db if torch.float32 in op.supported_dtypes("cpu")]
    ops = [op for op in ops if (not options.ops or name_of(op) in options.ops) and "jiterator" not in op.name]
    totals = Counter()
    for op in [op for op in ops if op.supports_autograd or not options.grad][first::step]:
        torch.manual_seed(0)
        samples = op.sample_inputs("cpu", torch.float32, requires_grad=options.grad)
        for number, sample in enumerate(itertools.islice(samples, options.samples)):
            torch._dynamo.utils.counters.clear()
            kind, detail = outcome(op, sample, options.grad)
            totals[kind] += 1
            print(f"{name_of(op)}[{number}]: {kind} {detail[:300]}", flush=True)
    for kind, count in totals.most_common():
        print(f"{count:5} of {totals.total()} ({count / totals.total():.1%}) {kind}")
    return int(totals[WRONG] > 0)


if __name__ == "__main__":
    sys.exit(main())
