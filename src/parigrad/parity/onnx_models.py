"""Checks an ONNX model on one device."""

from collections.abc import Mapping

import numpy as np

from parigrad.arrays import random
from parigrad.arrays.control import default_device
from parigrad.core.devices import Device
from parigrad.core.errors import Error
from parigrad.frontends.onnx.module import OnnxModule
from parigrad.parity.nonfinite import is_nonfinite
from parigrad.parity.report import Report, joined
from parigrad.parity.watching import Watch
from parigrad.transforms.compile import compile


def check_model(
    model: OnnxModule, inputs: Mapping[str, np.ndarray], device: Device, seed: int
) -> tuple[Report, list[str]]:
    """Moves the model there, and checks each plan of a compiled call. Also gives the problems of no kernel."""
    watch, outputs, problems = Watch(every=1), [], []
    with default_device(device):
        model.to(device)
        random.seed(seed)
        try:
            with watch.watching():
                outputs = [x.numpy() for x in compile(model)(**inputs)]
        except Error as error:
            if all(watch.reports):
                raise
            problems.append(f"the model failed after that fault: {error}")
    problems += [f"a plan could not be checked: {failure}" for failure in watch.failures[:1]]
    report = _of_whole(watch.reports, device, not outputs or any(is_nonfinite(x).any() for x in outputs))
    has_nan = [name for name, x in zip(model.output_names, outputs, strict=False) if (x != x).any()]
    if has_nan and report.ok:
        problems.append(f"the output {has_nan[0]!r} holds NaN, which no kernel made. {_carrier(model, inputs)}")
    return report, problems


def _of_whole(reports: list[Report], device: Device, has_nonfinite: bool) -> Report:
    """A NaN or an infinity in one plan's results is a fault only if the model's results have one."""
    whole = joined(reports)
    return Report(device, whole.kernels, [x for x in whole.faults if has_nonfinite or x.kind != "nonfinite"])


def _carrier(model: OnnxModule, inputs: Mapping[str, np.ndarray]) -> str:
    for kind, arrays in (("input", inputs), ("initializer", model.state_dict())):
        for name, array in arrays.items():
            if ((values := np.asarray(array)) != values).any():
                return f"The {kind} {name!r} holds NaN."
    return "It comes from a constant, or from arithmetic on constants and shapes."
