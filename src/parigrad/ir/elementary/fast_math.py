"""An NVIDIA GPU's quick functions, for layers whose inputs have only the digits of a low-precision float.

In float32, `sqrt` is within 2 ULP. The others are within 4 + 2 * abs(x), and give no subnormals.
"""

import math

from parigrad.ir.kernel import Value


def _exp(x: Value) -> Value:
    return x.builder.apply("fast_math_exp2", x * math.log2(math.e))


def _sigmoid(x: Value) -> Value:
    return x.builder.apply("fast_math_reciprocal", _exp(-x) + 1)


FAST_MATH = {"exp": _exp, "sigmoid": _sigmoid, "sqrt": lambda x: x.builder.apply("fast_math_sqrt", x)}
