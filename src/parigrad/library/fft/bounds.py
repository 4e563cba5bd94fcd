"""The reference for a pass of a Fourier transform, with its error bound."""

import math

import numpy as np

from parigrad.bounds.bounded import Bounded, ErrorModel, rounded, undecided_unless_finite, underflow, unit
from parigrad.bounds.references import STRAYING, Straying, reference_of
from parigrad.ir.specs import Call


@reference_of("fft_pass", part_of="fft")
def _fft_pass(call: Call, model: ErrorModel, x: Bounded) -> list[Bounded]:
    """As library/fft/common.py describes. Each stage errs in proportion to the norm of what it transforms."""
    (_, length, rest, _, _), dtype, scale = x.value.shape, call.results[0].dtype, call.attr("scale")
    signal, sign = np.ascontiguousarray(x.value).view(np.complex128)[..., 0], 1 if call.attr("inverse") else -1
    spectrum = np.fft.ifft(signal, axis=1, norm="forward") if sign > 0 else np.fft.fft(signal, axis=1)
    turns = np.outer(np.arange(length), np.arange(rest)) / (length * rest)
    spectrum = (spectrum * (np.exp(sign * 2j * np.pi * turns) * scale)[:, :, None]).swapaxes(1, 2)
    result = Bounded(np.stack([spectrum.real, spectrum.imag], -1))
    if model.has_bounds:
        size = np.abs(spectrum)
        peak = size.max(2, keepdims=True)
        norm = peak * np.sqrt(np.square(size / np.where(peak > 0, peak, 1)).mean(2, keepdims=True))
        # A pure tone's error is not spread out: it lands on the tone and on its aliases.
        radius = (norm + peak / 4) * (8 * unit(dtype) * math.log2(2 * length)) + 2 * length * underflow(dtype, model)
        result = undecided_unless_finite(result.loosened(radius[..., None]), model)
    return [rounded(result, dtype, model)]


STRAYING["fft"] = Straying(is_normwise=True)
