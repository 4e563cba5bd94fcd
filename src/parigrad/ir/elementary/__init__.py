"""Elementary functions of float32 and float64, written once in the IR so that they vectorise and agree on every device.

docs/numerics.md gives their accuracy.
"""

from collections.abc import Callable

from parigrad.ir.elementary import angles, exponentials, logarithms, powers, trigonometric
from parigrad.ir.elementary.exponentials import exp_of_weight
from parigrad.ir.elementary.logarithms import log
from parigrad.ir.kernel import Value

__all__ = ["ELEMENTARY", "exp_of_weight", "log"]

ELEMENTARY: dict[str, Callable[..., Value]] = {
    "exp": exponentials.exp,
    "exp2": exponentials.exp2,
    "expm1": exponentials.expm1,
    "sinh": exponentials.sinh,
    "cosh": exponentials.cosh,
    "tanh": exponentials.tanh,
    "erf": exponentials.erf,
    "sigmoid": exponentials.sigmoid,
    "log": logarithms.log,
    "log2": logarithms.log2,
    "log10": logarithms.log10,
    "log1p": logarithms.log1p,
    "logaddexp": logarithms.logaddexp,
    "asinh": logarithms.asinh,
    "acosh": logarithms.acosh,
    "atanh": logarithms.atanh,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": angles.asin,
    "acos": angles.acos,
    "atan": angles.atan,
    "atan2": angles.atan2,
    "hypot": angles.hypot,
    "power": powers.power,
    "split_power": powers.float_power,
}
