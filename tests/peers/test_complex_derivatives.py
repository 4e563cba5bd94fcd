"""Derivatives with complex inputs or outputs follow JAX's convention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import parigrad as pg

FUNCTIONS = {
    "complex to real": lambda xp, z, x: xp.abs(z) * xp.imag(z * z) + xp.real(z),
    "real to complex": lambda xp, z, x: xp.exp(1j * x) * x.astype(xp.complex64),
    "holomorphic": lambda xp, z, x: xp.asinh(z) / xp.tan(z) + z**x,
    "conjugates": lambda xp, z, x: xp.conj(z) @ z.T @ (z * x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_pullbacks_and_tangents_match(name, natively):
    a, b, x = np.random.default_rng(0).uniform(-1, 1, (3, 2, 4)).astype(np.float32)
    primals, tangents = (a + 1j * b, x), (x - 1j * a, b)

    def derivatives(library, xp):
        def function(z, x):
            return FUNCTIONS[name](xp, z, x)

        given = tuple(map(xp.asarray, primals))
        out, pullback = library.vjp(function, *given)
        return *pullback(out), library.jvp(function, given, tuple(map(xp.asarray, tangents)))[1]

    with jax.default_device(jax.devices("cpu")[0]):
        expected = derivatives(jax, jnp)
    for ours, theirs in zip(derivatives(pg, pg), expected, strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
