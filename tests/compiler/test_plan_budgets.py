"""The main workloads keep their counts of kernels and of bytes, so that a lost fusion fails without any timing."""

from functools import partial

import pytest
from planning import plan_for, through_a_file, training_step

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn
from parigrad.core.blocks import block_format
from parigrad.core.trees import flatten
from parigrad.models import GPTConfig
from parigrad.models.architectures import build
from parigrad.models.decoder import Decoder, Sampling

MIB = 1 << 20


def both_ways(function, dtype, *shapes):
    pg.eval(arrays := [pg.zeros(shape, dtype) for shape in shapes])

    def run():
        results, pullback = pg.vjp(function, *arrays)
        return results, pullback(results)

    return run


def norm(dtype):
    return both_ways(F.add_rms_norm, dtype, (4096, 768), (4096, 768), (768,))


def channel_mix(dtype):
    return both_ways(F.channel_mix, dtype, (8, 512, 768), (8, 768), (768,), (768, 3072), (3072, 768))


def recurrence(dtype):
    return both_ways(F.wkv7, dtype, *[(8, 1024, 12, 64)] * 6)


def token(dtype, format=None):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = {"model_type": "llama", "vocab_size": 49152, "num_hidden_layers": 2, "tie_word_embeddings": True}
    model = build(config | sizes).to(dtype)
    for module in model.modules():
        if format and isinstance(module, nn.Linear | nn.Embedding):
            rows, width = module.weight.shape
            form = block_format(format)
            module.weight = pg.Quantized(pg.zeros((rows, width // form.length * form.nbytes), pg.uint8), format)
    decoder = Decoder(model, 1, 2048)

    def run():
        with pg.matmul_precision("int8" if format else "highest"):
            return decoder.decode_token(Sampling(0.7))

    return run


def convolutions(x, first, second):
    return F.max_pool2d(F.conv2d(F.relu(F.conv2d(x, first, padding=1)), second, stride=2), 3, 2)


def attention_block(q, kv, cos, sin):
    return F.attention(F.rope(q, cos, sin), F.rope(kv, cos, sin), kv, causal=True)


# Sizes that no tile divides.
ODD = {
    "convolutions": (convolutions, (3, 5, 61, 47), (19, 5, 3, 3), (11, 19, 5, 3)),
    "attention with rope": (attention_block, (3, 131, 6, 40), (3, 131, 2, 40), (131, 20), (131, 20)),
    "odd norm": (F.add_rms_norm, (1021, 333), (1021, 333), (333,)),
    "odd wkv7": (F.wkv7, *[(3, 77, 5, 24)] * 6),
    "selective scan": (F.selective_scan, (3, 77, 50), (3, 77, 50), (50, 12), (3, 77, 12), (3, 77, 12)),
}
WORKLOADS = {
    **{
        name: lambda dtype, f=function, shapes=shapes: both_ways(f, dtype, *shapes)
        for name, (function, *shapes) in ODD.items()
    },
    "odd GPT step": partial(training_step, GPTConfig(2, 90, 3, 127, 1001), 5),
    "small GPT step": partial(training_step, GPTConfig(), 16),
    "GPT-2 step, 2 layers": partial(training_step, GPTConfig(2, 768, 12, 1024, 50304), 16),
    "add and RMS norm": norm,
    "Llama token, 2 layers": token,
    "Llama token, 2 layers in Q4_0": partial(token, format="q4_0"),
    "channel mix": channel_mix,
    "wkv7": recurrence,
}
# The most launches, MiB of arena, and MiB that all the launches are given. Lower them when the compiler does better.
BUDGETS = {
    ("small GPT step", "cpu", "float32"): (144, 69, 503),
    ("small GPT step", "sm_90", "bfloat16"): (152, 46, 280),
    ("GPT-2 step, 2 layers", "sm_90", "bfloat16"): (105, 2691, 16345),
    ("add and RMS norm", "cpu", "float32"): (2, 0.2, 61),
    ("add and RMS norm", "sm_90", "bfloat16"): (2, 0.8, 32),
    ("Llama token, 2 layers", "cpu", "float32"): (47, 0.2, 263),
    ("Llama token, 2 layers", "sm_90", "bfloat16"): (41, 0.7, 132),
    ("Llama token, 2 layers in Q4_0", "cpu", "float32"): (52, 0.2, 54),
    ("channel mix", "cpu", "float32"): (11, 61, 547),
    ("channel mix", "sm_90", "float32"): (13, 109, 739),
    ("channel mix", "sm_90", "bfloat16"): (11, 31, 274),
    ("wkv7", "sm_90", "bfloat16"): (5, 244, 859),
    ("convolutions", "cpu", "float32"): (28, 1.7, 11.4),
    ("convolutions", "sm_90", "bfloat16"): (49, 1.1, 7.2),
    ("attention with rope", "cpu", "float32"): (12, 1.1, 6.6),
    ("attention with rope", "sm_90", "bfloat16"): (12, 0.7, 3.5),
    ("odd norm", "cpu", "float32"): (2, 0.1, 6.6),
    ("odd norm", "sm_90", "bfloat16"): (2, 0.2, 3.6),
    ("odd wkv7", "cpu", "float32"): (5, 0.6, 4.5),
    ("odd wkv7", "sm_90", "bfloat16"): (10, 2.3, 7.1),
    ("selective scan", "cpu", "float32"): (13, 0.5, 1.8),
    ("selective scan", "sm_90", "bfloat16"): (15, 0.5, 1.4),
    ("odd GPT step", "cpu", "float32"): (91, 12.0, 89.8),
    ("odd GPT step", "sm_90", "bfloat16"): (99, 7.2, 51.9),
}


@pytest.mark.parametrize(("workload", "machine", "dtype"), BUDGETS)
def test_a_plan_keeps_within_its_budget(workload, machine, dtype):
    with pg.default_device("cpu"):
        plan = plan_for(machine, WORKLOADS[workload](getattr(pg, dtype)))
    given = sum(region.nbytes for step in plan.steps for regions in step.arguments for region in regions)
    launches, arena, traffic = BUDGETS[workload, machine, dtype]
    assert not any(step.on_host for step in plan.steps)
    assert len(plan.steps) <= launches
    assert plan.arena_bytes <= arena * MIB
    assert given <= traffic * MIB


@pytest.mark.parametrize("machine", ["cpu", "sm_90"])
@pytest.mark.parametrize("workload", [*ODD, "3 by 3 convolution"])
def test_a_saved_graph_needs_what_the_direct_call_needs(workload, machine, tmp_path, on_cpu):
    function, *shapes = ODD.get(workload) or (partial(F.conv2d, padding=1), (8, 64, 56, 56), (64, 64, 3, 3))

    def both(*arrays):
        results, pullback = pg.vjp(function, *arrays)
        return flatten([results, pullback(results)])[0]

    pg.eval(arrays := [pg.zeros(shape) for shape in shapes])
    direct, stored = (plan_for(machine, f) for f in (lambda: both(*arrays), through_a_file(both, arrays, tmp_path)))
    assert [step.ops for step in stored.steps] == [step.ops for step in direct.steps]
    assert stored.arena_bytes == direct.arena_bytes


def test_steps_that_may_overlap_cost_a_small_plan_little_memory():
    def chain():
        y = x
        for _ in range(100):
            y = y @ y
        return y

    with pg.default_device("cpu"):
        pg.eval(x := pg.ones((64, 64)))
        assert plan_for("sm_90", chain).arena_bytes <= 3 * 64 * 64 * 4


def test_a_small_scatter_lands_on_its_input_where_steps_may_overlap():
    with pg.default_device("cpu"):
        pg.eval(x := pg.ones((64, 64)), rows := pg.asarray([1, 4]))
        plan = plan_for("sm_90", lambda: pg.scatter_add(x[0] * 2, rows, x[1, :2]) + 1)
    assert [step.spec.attr("in_place") for step in plan.steps if "scatter_add" in step.ops] == [True]
