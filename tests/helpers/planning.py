"""Plans work for a device that need not be present."""

import parigrad as pg
from parigrad import optim
from parigrad.backends import backend_for
from parigrad.backends.cuda.target import make_target
from parigrad.compiler.lower import lower
from parigrad.core.devices import CPU
from parigrad.models.gpt import GPT, next_token_loss
from parigrad.tracing.to_graph import trace_to_graph

TARGETS = {architecture: make_target(architecture) for architecture in ("sm_90", "sm_86", "sm_75")}


def plan_of(function, *args):
    """The plan that `compile` would run."""
    traced = trace_to_graph(function, *args)
    assert not traced.spans_devices
    return traced.plan()


def plan_for(architecture, function):
    """The plan of `function()`, whose arrays are on the cpu, as it would be on that GPU or on the "cpu"."""
    target = backend_for(CPU).target if architecture == "cpu" else TARGETS[architecture]
    traced = trace_to_graph(function)
    return lower(traced.closed(), target, traced.updates)


def training_step(config, batch, dtype):
    model = GPT(config)
    optimizer, tokens = optim.AdamW(model.parameters()), pg.zeros((batch, config.context), pg.int64)

    def step():
        with pg.autocast(dtype):
            loss, grads = pg.value_and_grad(next_token_loss)(model, tokens, tokens)
        optimizer.step(optim.clip_grad_norm(grads, 1.0)[0])
        return loss

    return step


def through_a_file(function, arrays, folder):
    """`lambda: function(*arrays)`, as a graph that was saved and loaded. The function gives a list of arrays."""
    graph, inputs = pg.Graph(), {f"x{number}": x for number, x in enumerate(arrays)}
    graph.set_outputs(*function(*(graph.input(name, x.shape, x.dtype) for name, x in inputs.items())))
    graph.save(folder / "graph")
    executable = pg.Session().compile(pg.Graph.load(folder / "graph"))
    return lambda: executable.run(inputs)
