"""The training step in JAX: one jitted function over donated state, in float32."""

import functools
import itertools

import jax
import jax.numpy as jnp

from benchmarks.workloads import BETAS, EPS, LR, MAX_NORM, WEIGHT_DECAY


def next_token_loss(weights, workload, tokens, targets):
    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name, x):
        centered = x - x.mean(-1, keepdims=True)
        scale = jax.lax.rsqrt((centered * centered).mean(-1, keepdims=True) + 1e-5)
        return centered * scale * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    # Tokens as rows, since XLA's CPU matmul is fastest on plain matrices.
    x = (weights["wte.weight"][tokens] + weights["wpe.weight"][: tokens.shape[1]]).reshape(tokens.size, -1)
    for block in (f"h.{number}" for number in range(workload.layers)):
        parts = jnp.split(linear(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x)), 3, axis=-1)
        q, k, v = (part.reshape(*tokens.shape, workload.heads, -1) for part in parts)
        x += linear(f"{block}.attn.c_proj", jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        hidden = jax.nn.gelu(linear(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x)), approximate=True)
        x += linear(f"{block}.mlp.c_proj", hidden)
    log_probabilities = jax.nn.log_softmax(norm("ln_f", x) @ weights["wte.weight"].T)
    return -jnp.take_along_axis(log_probabilities, targets.reshape(-1, 1), axis=-1).mean()


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def train(workload, state, batch):
    weights, means, squares, count = state
    loss, grads = jax.value_and_grad(next_token_loss)(weights, workload, *batch)
    norm = jnp.sqrt(sum(jnp.vdot(grad, grad) for grad in grads.values()))
    grads = jax.tree.map(lambda grad: grad * jnp.minimum(1, MAX_NORM / (norm + 1e-6)), grads)
    (first, second), count = BETAS, count + 1
    means = jax.tree.map(lambda mean, grad: first * mean + (1 - first) * grad, means, grads)
    squares = jax.tree.map(lambda square, grad: second * square + (1 - second) * grad * grad, squares, grads)

    def updated(weight, mean, square):
        change = mean / (1 - first**count) / (jnp.sqrt(square / (1 - second**count)) + EPS)
        return weight * (1 - LR * WEIGHT_DECAY) - LR * change

    return (jax.tree.map(updated, weights, means, squares), means, squares, count), loss


class Training:
    def __init__(self, workload, weights, batches):
        self.workload = workload
        weights = jax.tree.map(jnp.array, workload.weights() if weights is None else weights)
        means, squares = (jax.tree.map(jnp.zeros_like, weights) for _ in range(2))
        self.state = weights, means, squares, jnp.zeros((), jnp.float32)
        self.batches = itertools.cycle([jnp.array(batch, jnp.int32) for batch in batches])

    def step(self):
        self.state, loss = train(self.workload, self.state, next(self.batches))
        return loss

    def wait(self):
        jax.block_until_ready(self.state)
