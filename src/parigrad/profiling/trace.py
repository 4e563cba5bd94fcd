"""A profile as a timeline, in Chrome's Trace Event Format."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from parigrad.core.sources import place_text
from parigrad.io.atomic import replacing
from parigrad.profiling.kernels import TimedLaunch


def write_trace(path: Path, launches: Sequence[TimedLaunch], left_out: int) -> None:
    with replacing(path) as draft, draft.open("w", encoding="ascii") as file:
        file.write(f'{{"displayTimeUnit": "ns", "otherData": {{"launches_left_out": {left_out}}}, "traceEvents": [')
        for number, event in enumerate(_events(launches)):
            file.write(f"{',' * bool(number)}\n{json.dumps(event)}")
        file.write("\n]}\n")


def _events(launches: Sequence[TimedLaunch]) -> Iterator[dict[str, Any]]:
    """Each device is a thread, and times are microseconds from the first launch."""
    process, origin = os.getpid(), min((launch.start for launch in launches), default=0)
    devices = sorted({launch.kernel.device for launch in launches})
    threads = {device: number for number, device in enumerate(devices, process + 1)}
    yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": "parigrad"}}
    for device, thread in threads.items():
        yield {"ph": "M", "name": "thread_name", "pid": process, "tid": thread, "args": {"name": device}}
    for kernel, start, nanoseconds, nbytes, flops in launches:
        details: dict[str, Any] = {"line": place_text(kernel.file, kernel.line, kernel.part), "shapes": kernel.shapes}
        for name, rate, amount in (("bytes", "GB/s", nbytes), ("flops", "GFLOP/s", flops)):
            if amount:
                details |= {name: amount} | ({rate: round(amount / nanoseconds, 3)} if nanoseconds else {})
        yield {
            "ph": "X",
            "name": kernel.name,
            "cat": kernel.runs_in,
            "pid": process,
            "tid": threads[kernel.device],
            "ts": (start - origin) / 1000,
            "dur": nanoseconds / 1000,
            "args": details,
        }
