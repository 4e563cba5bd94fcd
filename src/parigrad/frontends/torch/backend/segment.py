"""One segment of an ATen graph, compiled by us and called with PyTorch's tensors."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import fx

from parigrad.backends import available, backend_for
from parigrad.core.cache import LruCache
from parigrad.core.devices import CPU, Device
from parigrad.core.errors import DeviceError, Error
from parigrad.core.heap import collector_paused
from parigrad.core.sizes import Assumptions, Conditions, Values
from parigrad.frontends.torch.aten import RULES
from parigrad.frontends.torch.backend.launching import SegmentLaunch, launch_elsewhere, launch_in_place
from parigrad.frontends.torch.backend.layouts import InputLayout, ResultLayout
from parigrad.frontends.torch.backend.partition import is_write
from parigrad.frontends.torch.backend.saved import CHANNELS_LAST
from parigrad.frontends.torch.backend.sizes import InputSizes
from parigrad.frontends.torch.backend.tracing import TracedSegment, trace_segment
from parigrad.runtime.binding import graph_at
from parigrad.runtime.loaded_executable import LoadedExecutable
from parigrad.runtime.lock import lock
from parigrad.runtime.sized import MAX_VARIANTS, Heat
from parigrad.tracing.sized_plans import SizedPlans, fixed_plan_for

RULES[torch.ops.aten.copy_.default] = RULES[torch.ops.aten.copy.default]  # The segment does the writing.
_MAX_LAUNCHES = 64  # Each is for one set of shapes and strides, and takes little to make again.


@dataclasses.dataclass
class _SegmentVariant:
    traced: TracedSegment
    conditions: Conditions
    in_place: dict[int, int]  # From a result to the input that the plan itself overwrites with it.
    plans: SizedPlans | None  # If the graph has run-time sizes.
    fixed: LruCache[Values, LoadedExecutable] = dataclasses.field(default_factory=lambda: LruCache(MAX_VARIANTS))


class CompiledSegment:
    """The tensors are on `home`, and the work runs there too unless a `device` is given."""

    __name__ = "parigrad_segment"  # As FX prints it.

    def __init__(self, module: fx.GraphModule, home: torch.device, device: Device | None) -> None:
        own = available(str(home))
        self._module, self._home, self._device = module, home, device or own
        if self._device is not own and own is not CPU:
            raise DeviceError(f"the option device='{device}' is for a model on the cpu, not on {home}. Leave it out.")
        self._run = launch_in_place if self._device is own else launch_elsewhere
        inputs, outputs = module.graph.find_nodes(op="placeholder"), module.graph.output_node().args[0]
        self._sizes = InputSizes([node.meta["val"] for node in inputs])
        self._is_tensor = [isinstance(node.meta["val"], torch.Tensor) for node in inputs]
        self._results = [ResultLayout(node.meta["val"], CHANNELS_LAST in node.meta) for node in outputs]
        self._writes = {number: inputs.index(x.args[0]) for number, x in enumerate(outputs) if is_write(x)}
        self._variants: LruCache[Hashable, list[_SegmentVariant]] = LruCache(MAX_VARIANTS)
        self._launches: LruCache[Hashable, tuple[SegmentLaunch, dict[int, int], bool]] = LruCache(_MAX_LAUNCHES)
        self._heat = Heat()

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        pairs = zip(inputs, self._is_tensor, strict=True)
        key = tuple([(x.shape, x.stride()) if is_tensor else x for x, is_tensor in pairs])
        with lock:
            found = self._launches.get(key)
            is_hot = (found is None or found[2]) and self._heat.is_hot(hash(key))
            if found is None or is_hot:
                found = self._launches.put(key, self._prepare(inputs, is_hot), 1)
        launch, in_place, _ = found
        results = self._run(launch, inputs, self._home)
        if self._writes:
            made = iter(results)
            results = [inputs[in_place[n]] if n in in_place else next(made) for n in range(len(self._results))]
            for number, place in self._writes.items():
                if number not in in_place:
                    results[number] = inputs[place].copy_(results[number])
        return results

    @collector_paused
    def _prepare(self, inputs: Sequence[Any], is_hot: bool) -> tuple[SegmentLaunch, dict[int, int], bool]:
        """With the results that it writes in place, and whether its kernels have run-time sizes."""
        layouts = tuple(InputLayout.of(x) if isinstance(x, torch.Tensor) else None for x in inputs)
        values, key = self._sizes.values(inputs), (layouts, self._sizes.fixed_part(inputs))
        variants = self._variants.get(key) or self._variants.put(key, [], 1)
        if (variant := next((x for x in variants if x.conditions.hold(values)), None)) is None:
            variants[:] = [variant := self._trace(inputs, layouts, values), *variants[: MAX_VARIANTS - 1]]
        traced, executable = variant.traced, variant.fixed.get(values)
        if is_general := executable is None and variant.plans is not None and not is_hot:
            assert variant.plans is not None
            executable = variant.plans.at(values)
        elif executable is None:
            graph = traced.graph if variant.plans is None else graph_at(traced.graph, values)
            executable = fixed_plan_for(backend := backend_for(self._device), graph, traced.updates).load(False)
            executable.commands = backend.for_recurring_buffers(executable.commands)
            variant.fixed.put(values, executable, 1)
        results = [x for number, x in enumerate(self._results) if number not in variant.in_place]
        return SegmentLaunch(executable, traced, layouts, results), variant.in_place, is_general

    def _trace(self, inputs: Sequence[Any], layouts: Sequence[Any], values: Values) -> _SegmentVariant:
        in_place = {
            number: place
            for number, place in self._writes.items()
            if inputs[place].numel() and not (layouts[place].has_gaps or layouts[place].expanded)
        }
        orders = [layouts[in_place[n]].order if n in in_place else x.order for n, x in enumerate(self._results)]

        def trace(assumptions: Assumptions, is_general: bool) -> _SegmentVariant:
            with assumptions.active():
                shapes = self._sizes.general(inputs)
                shapes = shapes if is_general else [[n if type(n) is float else int(n) for n in x] for x in shapes]
                traced = trace_segment(self._module, shapes, layouts, orders, in_place, self._device)
            backend = backend_for(self._device)
            plans = SizedPlans(traced.graph, None, traced.updates, backend) if is_general else None
            return _SegmentVariant(traced, assumptions.conditions, in_place, plans)

        if max(values, default=0) > 1:
            try:
                return trace(Assumptions(values), is_general=True)
            except (Error, TypeError):  # A rule may need plain numbers, and an error should name them.
                pass
        return trace(Assumptions(values), is_general=False)
