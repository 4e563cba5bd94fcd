"""`pg.check` finds nothing in sound programs: the op table, and training steps of both models."""

import random
from collections import defaultdict

import numpy as np
import pytest
from devices import is_software
from op_table import FULL
from simulated_gpu.backend import simulated_cuda

import parigrad as pg
from parigrad import optim
from parigrad.core.dtypes import is_float, is_inexact
from parigrad.models.gpt import GPT, GPTConfig, next_token_loss
from parigrad.models.rwkv7 import RWKV7, RWKV7Config
from parigrad.nn import functional as F
from parigrad.parity.findings import BUGS
from parigrad.parity.op_cases import every_case, in_double

CASES = defaultdict(list)
for case in every_case():
    CASES[case.op.name].append(case)
MODELS = {"gpt": (GPT, GPTConfig), "rwkv7": (RWKV7, RWKV7Config)}


def check_training(name, dtype, layers):
    """The first step, and one after some training, since RWKV-7 starts with zeros that hide most of its gradients."""
    pg.random.seed(0)
    kind, configure = MODELS[name]
    model = kind(config := configure(layers, width=32, heads=2, context=40, vocabulary=64))
    optimizer = optim.AdamW(model.parameters(), lr=1e-3)
    text = np.random.default_rng(0).integers(config.vocabulary, size=(3, config.context + 1))
    batch = pg.asarray(text[:, :-1]), pg.asarray(text[:, 1:])

    @pg.compile
    def step(tokens, targets):
        with pg.autocast(None if dtype is pg.float32 else dtype):
            loss, grads = pg.value_and_grad(next_token_loss)(model, tokens, targets)
        optimizer.step(optim.clip_grad_norm(grads, 1.0)[0])
        return loss

    reports = [pg.check(step, *batch)]
    for _ in range(3):
        step(*batch).item()
    for report in (*reports, pg.check(step, *batch)):
        assert report.ok, report.first_fault
        assert len(report.kernels) > 30 and max(kernel.undecided for kernel in report.kernels) < 0.01


@pytest.mark.parametrize("dtype", [pg.float32, pg.bfloat16], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_training_raises_no_false_alarm(name, dtype, device):
    if not FULL and (is_software(device) or (device == "cpu" and (name == "gpt") == (dtype is pg.bfloat16))):
        pytest.skip("not in the sample: set PARIGRAD_TEST_FULL=1")
    check_training(name, dtype, layers=2 if FULL or device != "cpu" else 1)


def check_tensor_core_work(dtype):
    def f(x, weight, bias, q):
        return F.linear(x, weight, bias), F.attention(q, q * 2, q + 1, causal=True)

    rng = np.random.default_rng(0)
    shapes = (40, 1024), (24, 1024), (24,), (1, 150, 1, 32)
    x, weight, bias, q = (pg.asarray(rng.standard_normal(shape).astype(dtype)) for shape in shapes)
    with pg.matmul_precision("tf32"):
        report = pg.check(f, abs(x), abs(weight), bias, q, grad=True)  # Truncation adds up if all terms are positive.
    assert report.ok, report.first_fault


@pytest.mark.parametrize("dtype", [pg.float32, pg.bfloat16, pg.float16], ids=str)
def test_tensor_cores_raise_no_false_alarm(dtype, device):
    if device != "cuda":
        pytest.skip("only cuda uses them")
    check_tensor_core_work(dtype)


@pytest.mark.parametrize("dtype", [pg.float32, pg.bfloat16, pg.float16], ids=str)
def test_simulated_tensor_cores_raise_no_false_alarm(dtype):
    with simulated_cuda():
        check_tensor_core_work(dtype)


def sample(op, device):
    """A software driver compiles slowly, so it gets one case of each op at most."""
    chosen = random.Random(op)
    if is_software(device):
        return chosen.sample(CASES[op], 1) if chosen.random() < 1 / 8 or FULL else []
    if FULL:
        return CASES[op]
    return chosen.sample(CASES[op], 1 if device == "cpu" else min(3, len(CASES[op])))


def check_together(cases):
    """As one plan, whose kernels compile together."""
    inputs = [[pg.asarray(x) for x in case.inputs()] for case in cases]
    return pg.check(lambda inputs: [case.apply(*each) for case, each in zip(cases, inputs, strict=True)], inputs)


def stays_finite(case):
    """By the op's own NumPy reference, rounded to the dtypes of the results."""
    inputs = case.inputs()
    pairs = zip(case.reference(*inputs), case.apply(*map(pg.asarray, inputs)), strict=False)
    with np.errstate(all="ignore"):
        return all(np.isfinite(in_double(x.astype(like.dtype))).all() for x, like in pairs if is_inexact(like.dtype))


@pytest.mark.parametrize("op", CASES)
def test_the_op_table_raises_no_false_alarm(op, device):
    """Where the reference itself gives a NaN or an infinity, `nonfinite` is a true alarm."""
    if not (cases := sample(op, device)):
        pytest.skip("not in the sample: set PARIGRAD_TEST_FULL=1")
    groups = defaultdict(list)
    for case in cases:
        groups[case.dtype, stays_finite(case)].append(case)  # The narrowest dtype in a plan sets its tolerance.
    for (_, is_finite), group in groups.items():
        fault = check_together(group).first_fault
        assert fault is None or (fault.kind == "nonfinite" and not is_finite), [*map(str, group)]


def is_differentiated(case):
    return case.dtype in (pg.float32, pg.bfloat16) and case.sample.smooth and case.op.kind != "elementwise"


@pytest.mark.parametrize("op", [op for op, cases in CASES.items() if any(map(is_differentiated, cases))])
def test_derivatives_in_the_op_table_have_no_wrong_kernel(op, device):
    cases = [
        case for case in CASES[op] if is_differentiated(case) and is_float(case.reference(*case.inputs())[0].dtype)
    ]
    cases = [case for case in cases if any(is_float(x.dtype) for x in case.inputs())]
    if not cases or is_software(device) or not (FULL or device != "cpu" or random.Random(op).random() < 0.25):
        pytest.skip("no derivative, or not in the sample")
    for case in random.Random(op).sample(cases, min(len(cases), 4 if FULL else 1)):
        report = pg.check(case.apply, *map(pg.asarray, case.inputs()), grad=True)
        assert [fault for fault in report.faults if fault.kind in BUGS] == [], str(case)


@pytest.mark.parametrize("dtype", [pg.float32, pg.float64], ids=str)
def test_logaddexp_may_cancel_its_terms(dtype, device):
    a = np.linspace(-0.9, -0.5, 999)
    report = pg.check(pg.logaddexp, pg.asarray(a, dtype), pg.asarray(np.log(1.002 - np.exp(a)), dtype))
    assert report.ok, report.first_fault


def test_the_gradient_of_one_step_of_wkv7_raises_no_false_alarm(device):
    operands = pg.asarray(np.random.default_rng(0).uniform(-0.5, 0, (6, 2, 1, 3, 8)), pg.float32)
    report = pg.check(F.wkv7, *operands, grad=True)
    assert report.ok, report.first_fault
