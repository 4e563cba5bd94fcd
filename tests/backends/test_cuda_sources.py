"""Every kernel that the cuda back end generates compiles with NVRTC, which needs no GPU."""

import dataclasses
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from op_table import FULL, cases
from planning import TARGETS, plan_for, training_step
from random_programs import seeds
from random_programs.exact import LARGE_SHAPES, TILED, Program
from tiny_models import CONFIGS

import parigrad as pg
from parigrad.backends.cuda import compiler
from parigrad.backends.cuda.dependencies import dependencies
from parigrad.backends.cuda.target import generate, table_sets
from parigrad.core.blocks import FORMATS as BLOCK_FORMATS
from parigrad.core.dtypes import is_float
from parigrad.library.attention.op import attend
from parigrad.models.architectures import build
from parigrad.models.decoder import Decoder, Sampling
from parigrad.models.gpt import GPTConfig

pytest.importorskip("cuda.pathfinder", reason="NVRTC is not installed")

pytestmark = pytest.mark.usefixtures("on_cpu")

WITHOUT_DERIVATIVE = ("qr", "svd", "eigh", "eig", "on_pairs")


def launches(steps):
    """A loop has no kernel but those of its body."""
    return [launch for step in steps for launch in (launches(step.body) if step.body else [step])]


def assert_compiles(plan, architecture):
    steps = [
        step for step in launches(plan.steps) if not step.on_host and not TARGETS[architecture].library_of(step.spec)
    ]
    kernels = {(step.spec, table_sets(step)) for step in steps}
    for spec, sets in kernels:
        source = generate(spec, sets, TARGETS[architecture])
        assert source.shared_bytes <= TARGETS[architecture].gpu.shared_bytes
        assert compiler.compile_source(source.text, architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize("names", [["scale"], ["scale", "softcap", "fill"]], ids="-".join)
def test_attention_compiles_with_numbers_as_an_operand(names):
    attrs = {name: -1.0 if name == "fill" else 1.0 for name in names}
    x, numbers = pg.ones((1, 128, 2, 64), pg.bfloat16), pg.asarray([list(attrs.values())])
    pg.eval(x)

    def attention(q):
        return pg.Array(attend(*[q._value] * 3, None, numbers=numbers._value, causal=True, as_written=True, **attrs))

    assert_compiles(plan_for("sm_90", lambda: pg.vjp(attention, x)[1](x)), "sm_90")


def forward_and_backward(case):
    arrays = [pg.asarray(values) for values in case.inputs()]
    floats = [number for number, array in enumerate(arrays) if is_float(array.dtype)]

    def apply(*varied):
        given = dict(zip(floats, varied, strict=True))
        return case.apply(*(given.get(number, array) for number, array in enumerate(arrays)))

    def run():
        results, pullback = pg.vjp(apply, *(arrays[number] for number in floats))
        return results if case.op.name in WITHOUT_DERIVATIVE else (results, pullback(results))

    return run


def is_compiled_by_default(case):
    return (case.number == 0 and case.dtype is case.op.dtypes[0]) or random.Random(str(case)).random() < 0.08


@pytest.mark.parametrize("case", cases(lambda case: FULL or is_compiled_by_default(case)), ids=str)
def test_op_and_its_derivative_compile(case):
    assert_compiles(plan_for("sm_90", forward_and_backward(case)), "sm_90")


@pytest.mark.parametrize("seed", seeds(80_000, 6))
def test_random_program_compiles(seed):
    def run():
        values = program.run(inputs)
        return [values[place] for place in program.outputs]

    program = (
        Program(seed) if seed % 3 else Program(seed, moves=TILED, shape=LARGE_SHAPES[seed // 3 % len(LARGE_SHAPES)])
    )
    inputs = [pg.asarray(program.values[place]) for place in program.inputs]
    assert_compiles(plan_for("sm_90", run), "sm_90")


@pytest.mark.parametrize("architecture", ["sm_86", "sm_75"])
@pytest.mark.parametrize(
    "case", cases(lambda case: case.op.name == "attention" and (FULL or case.number == 7)), ids=str
)
def test_attention_fits_smaller_gpus(case, architecture):
    assert_compiles(plan_for(architecture, forward_and_backward(case)), architecture)


@pytest.mark.parametrize(
    ("config", "dtype", "architecture"),
    [
        (GPTConfig(), pg.float32, "sm_90"),
        (GPTConfig(), pg.bfloat16, "sm_90"),
        (GPTConfig(), pg.bfloat16, "sm_75"),
        (GPTConfig(12, 768, 12, 1024, 50304), pg.bfloat16, "sm_90"),
    ],
    ids=str,
)
def test_training_step_compiles_with_no_host_step(config, dtype, architecture):
    plan = plan_for(architecture, training_step(config, 16, dtype))
    assert not any(step.on_host for step in plan.steps)
    assert_compiles(plan, architecture)


def test_graph_orders_every_pair_of_steps_that_touch_the_same_memory():
    steps = plan_for("sm_90", training_step(GPTConfig(layers=1), 16, pg.bfloat16)).steps
    exclusive = [bool(TARGETS["sm_90"].library_of(step.spec)) for step in steps]
    follows = []
    for waits in dependencies(steps, exclusive):
        follows.append(set(waits).union(*(follows[earlier] for earlier in waits)))

    def spans(step):
        return [
            (
                region.address.slot,
                region.address.offset,
                region.address.offset + region.nbytes,
                place >= step.input_count,
            )
            for regions in step.arguments
            for place, region in enumerate(regions)
        ]

    for first, second in itertools.combinations(range(len(steps)), 2):
        pairs = itertools.product(spans(steps[first]), spans(steps[second]))
        clash = any(a[0] == b[0] and a[1] < b[2] and b[1] < a[2] and (a[3] or b[3]) for a, b in pairs)
        assert first in follows[second] or not (clash or (exclusive[first] and exclusive[second]))
    assert any(len(earlier) < number for number, earlier in enumerate(follows))


@pytest.mark.parametrize("architecture", ["sm_90", "sm_75"])
def test_long_sorts_and_scatters_compile_with_no_host_step(architecture):
    keys, index = pg.zeros(1 << 20, pg.float64), pg.zeros(1 << 20, pg.int64)

    def run():
        rows = keys.reshape(-1, 4096)
        ordered = pg.argsort(rows), pg.argsort(keys.astype(pg.bfloat16))
        return ordered, pg.scatter_add(keys[:200], index, keys), pg.put_along_axis(keys[:200] > 0, index, keys > 0, 0)

    plan = plan_for(architecture, run)
    assert not any(step.on_host for step in plan.steps)
    assert_compiles(plan, architecture)


def test_sums_of_rows_of_a_megabyte_compile():
    rows = pg.zeros((128, 1 << 18))
    assert_compiles(plan_for("sm_90", lambda: rows.sum(axis=1)), "sm_90")


def test_a_token_of_a_large_llama_copies_neither_weights_nor_cache():
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = {"model_type": "llama", "vocab_size": 128256, "num_hidden_layers": 2} | sizes
    decoder = Decoder(build(config).to(pg.bfloat16), 1, 2048)
    plan = plan_for("sm_90", lambda: decoder.decode_token(Sampling(0.7)))
    scatters = [step.spec for step in plan.steps if step.ops == ("scatter",)]
    assert [spec.attr("in_place") for spec in scatters] == [True] * 4
    assert plan.arena_bytes < decoder.states[0][0].size * 2  # Less than one layer's keys, or its smallest matrix.
    assert len(plan.steps) <= 2 * 14 + 14 and not any(step.on_host or step.body for step in plan.steps)
    assert_compiles(plan if FULL else dataclasses.replace(plan, steps=plan.steps[:11]), "sm_90")


@pytest.mark.skipif(not FULL, reason="runs with PARIGRAD_TEST_FULL=1")
@pytest.mark.parametrize(
    ("kind", "dtype"), [*((kind, pg.float32) for kind in CONFIGS), ("qwen3", pg.bfloat16)], ids=str
)
def test_generation_compiles(kind, dtype):
    decoder = Decoder(build(CONFIGS[kind]).to(dtype), 2, 512)
    tokens, count = pg.asarray([[0] * 128] * 2), pg.asarray([128, 2], pg.int32)
    assert_compiles(plan_for("sm_90", lambda: decoder.prefill_chunk(tokens, count)), "sm_90")
    assert_compiles(plan_for("sm_90", lambda: decoder.decode_token(Sampling())), "sm_90")


@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_products_with_every_block_format_compile(format):
    weight = pg.Quantized(pg.ones((9, 2 * BLOCK_FORMATS[format].nbytes), pg.uint8), format)
    inputs = [pg.ones((rows, weight.shape[1]), pg.bfloat16) for rows in ((1, 3, 20) if FULL else (1,))]
    pg.eval(weight, inputs)
    assert_compiles(plan_for("sm_90", lambda: [pg.nn.functional.linear(x, weight) for x in inputs]), "sm_90")


def test_a_kernel_compiles_when_threads_take_no_more_work():
    (pool := ThreadPoolExecutor()).shutdown()
    job = compiler.start_compiling('extern "C" __global__ void late_kernel() {}', "sm_90", pool)
    assert job.result().startswith(b"\x7fELF")
