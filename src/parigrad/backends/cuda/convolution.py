"""Which convolutions go to cuDNN, and how they are described to it. None of this needs a GPU."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from parigrad.core.dtypes import HALF_FLOATS, DType, float32
from parigrad.core.shapes import Shape
from parigrad.library.windows.op import Slide, Slides, taps_of, windows_of

_MAX_ELEMENTS = (1 << 31) - 1


class Problem(NamedTuple):
    """The arrays are contiguous. cuDNN infers the groups from the channels of the images and of the weights."""

    images: Shape
    weights: Shape
    results: Shape
    slides: Slides
    dtype: DType
    for_weights: bool  # Whether it writes `weights`, from the cotangent in `results`.
    is_low_precision: bool  # Whether the values are half floats, even if they are stored in float32.

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in (self.images, self.weights, self.results)]

    @property
    def is_supported(self) -> bool:
        return self.dtype in (float32, *HALF_FLOATS) and len(self.slides) <= 3 and max(self.sizes) <= _MAX_ELEMENTS


def is_faster_in_cudnn(problem: Problem) -> bool:
    """It wins on large dense work with several taps, and loses on the rest. docs/benchmarks.md has the figures."""
    outs, ins, *taps = problem.weights
    is_dense = ins == problem.images[1] and ins % 8 == outs % 8 == 0 and math.prod(taps) > 1
    products = math.prod(problem.results) * ins * math.prod(taps)
    return is_dense and products >= 1 << 31 and (problem.is_low_precision or all(s.stride == 1 for s in problem.slides))


def as_problem(images: Shape, dtype: DType, attrs: Mapping[str, Any]) -> Problem:
    """From a `library_convolution`: the shape and dtype of its images, and its attrs."""
    (groups, ins, outs), slides = attrs["channels"], attrs["slides"]
    if len(slides) == 1:  # cuDNN takes two or three axes.
        slides, images = (Slide(1, 1), *slides), (*images[:2], 1, images[2])
    weights, results = (groups * outs, ins, *taps_of(slides)), (images[0], groups * outs, *windows_of(slides))
    return Problem(images, weights, results, slides, dtype, attrs["for_weights"], attrs["narrow"])
