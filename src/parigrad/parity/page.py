"""A report as one HTML page that needs no network."""

import base64
import hashlib
import math
from collections.abc import Mapping, Sequence
from html import escape
from importlib import resources

from parigrad.core.text import printable
from parigrad.parity import wording
from parigrad.parity.findings import Fault, KernelCheck

_PAGE = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>parigrad check: {verdict}</title>
<style>{style}</style>
</head>
<body>
<h1 class="{mood}">{verdict}</h1>
{faults}
<h2>Error along the program</h2>
<p class="legend"><span class="error">&#9679; error</span> is against float64 on the kernel's own inputs, and
<span class="drift">&#9473; drift</span> against a float64 run of the whole program. Both are shares of the
largest value. Above 1 <b>of bound</b>, rounding cannot explain the error. Click the plot to open a kernel.</p>
{plot}
<h2>Kernels</h2>
<p class="controls"><input id="search" type="search" placeholder="Filter by op, dtype or file" aria-label="Filter">
<label><input id="only-faults" type="checkbox"> faults only</label> <output id="shown"></output></p>
<div class="list">
<div class="row head"><span>kernel</span><span>error</span><span>of bound</span><span>drift</span><span>ops</span>
<span>outputs</span><span>line</span></div>
{kernels}
</div>
<script>{script}</script>
</body>
</html>
"""
_MAX_OPEN_FAULTS = 3
_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM, _HEIGHT = 1100, 64, 1090, 12, 252, 280
_GAP = 24  # Between the logarithmic scale and the rows for 0 and for infinity.


def page(device: str, kernels: Sequence[KernelCheck], faults: Sequence[Fault]) -> str:
    style, script = (resources.files(__package__).joinpath(x).read_text("utf-8") for x in ("page.css", "page.js"))
    kinds = {fault.kernel: fault.kind for fault in reversed(faults)}
    firsts = {kernel.code: number for number, kernel in reversed(list(enumerate(kernels)))}
    return _PAGE.format(
        style=style,
        script=script,
        policy=f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}",
        verdict=escape(wording.verdict(device, kernels, faults)),
        mood="bad" if faults else "good",
        faults=_faults(faults),
        plot=_plot(kernels, kinds),
        kernels="\n".join(_kernel(n, x, kinds.get(n, ""), firsts[x.code]) for n, x in enumerate(kernels)),
    )


def _hash(text: str) -> str:
    """With it, the browser runs our script and no other."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _faults(faults: Sequence[Fault]) -> str:
    cards = [
        f'<section class="fault"><p><b class="kind">{fault.kind}</b> '
        f'<a href="#k{fault.kernel}">{escape(wording.headline(fault))}</a></p>'
        f"{_source(fault)}<p>{escape(printable(fault.detail))}</p></section>"
        for fault in faults
    ]
    if later := cards[_MAX_OPEN_FAULTS:]:
        cards[_MAX_OPEN_FAULTS:] = [f"<details><summary>{len(later):,} more</summary>", *later, "</details>"]
    return "\n".join(cards)


def _source(found: Fault | KernelCheck) -> str:
    line = wording.source_line(found)
    quoted = f'<pre class="source">{escape(line)}</pre>' if line else ""
    return f'<p class="place">{escape(wording.place(found))}</p>{quoted}'


def _kernel(number: int, kernel: KernelCheck, kind: str, first: int) -> str:
    """Equal layers share a kernel, whose source is long, so only its `first` launch holds it."""
    ops, outputs = escape(wording.op_list(kernel.ops)), escape(printable(kernel.outputs))
    cells = (
        number,
        *wording.figures(kernel),
        f'<b class="kind">{kind}</b> {ops}' if kind else ops,
        outputs,
        escape(wording.place(kernel, short=True)),
    )
    if first == number:
        code = '<pre class="code">' + escape(printable(kernel.code, keep="\n\t"), quote=False) + "</pre>"
    else:
        code = (
            f'<pre class="code" data-like="k{first}">The same source as <a href="#k{first}">kernel {first}</a>.</pre>'
        )
    return (
        f'<details id="k{number}" class="kernel{" faulty" * bool(kind)}">'
        f'<summary class="row">{"".join(f"<span>{cell}</span>" for cell in cells)}</summary>'
        f'<div class="inside"><p>{ops} &rarr; {outputs}</p>{_source(kernel)}{code}</div></details>'
    )


class _Scale:
    """Logarithmic, with a row below for 0 and, if needed, one above for what is not finite."""

    def __init__(self, values: Sequence[float]) -> None:
        powers = [math.log10(value) for value in values if 0 < value < math.inf] or [-7]
        self.high = math.floor(max(powers)) + 1
        self.low = min(math.floor(min(powers)), self.high - 2)
        self.has_infinity = not all(map(math.isfinite, values))

    def y(self, value: float) -> float:
        if not math.isfinite(value):
            return _TOP
        return self._of_power(math.log10(value)) if value > 0 else _BOTTOM

    def _of_power(self, power: float) -> float:
        top, bottom = _TOP + _GAP * self.has_infinity, _BOTTOM - _GAP
        return round(bottom - (bottom - top) * (power - self.low) / (self.high - self.low), 1)

    def ticks(self) -> list[tuple[float, str]]:
        powers = range(self.high, self.low - 1, -math.ceil((self.high - self.low) / 8))
        ends: list[tuple[float, str]] = [(_BOTTOM, "0"), *[(_TOP, "inf, NaN")] * self.has_infinity]
        return [(self._of_power(power), f"1e{power}") for power in powers] + ends


def _plot(kernels: Sequence[KernelCheck], kinds: Mapping[int, str]) -> str:
    scale = _Scale([value for kernel in kernels for value in (kernel.error, kernel.drift)])
    width = (_RIGHT - _LEFT) / max(len(kernels), 1)
    xs = [round(_LEFT + (number + 0.5) * width, 2) for number in range(len(kernels))]
    parts = [
        f'<path class="grid" d="M{_LEFT} {y}H{_RIGHT}"/>'
        f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{label}</text>'
        for y, label in scale.ticks()
    ]
    every = next(step * 10**power for power in range(9) for step in (1, 2, 5) if len(xs) <= 20 * step * 10**power)
    parts += [f'<text x="{xs[n]}" y="{_HEIGHT - 6}" text-anchor="middle">{n}</text>' for n in range(0, len(xs), every)]
    drift = " ".join(f"{x},{scale.y(kernel.drift)}" for x, kernel in zip(xs, kernels, strict=True) if kernel.has_run)
    parts.append(f'<polyline class="drift" points="{drift}"/>')
    for number in sorted(range(len(kernels)), key=kinds.__contains__):  # Faults last, so that they lie on top.
        kernel, x, is_faulty = kernels[number], xs[number], number in kinds
        (error, _, drifted), band = wording.figures(kernel), max(width, 6 * is_faulty)
        hint = (
            f"kernel {number}: {wording.op_list(kernel.ops)}\n{wording.place(kernel, short=True)}\n"
            f"error {error}, drift {drifted}"
        )
        parts.append(
            f'<a href="#k{number}" class="{"faulty" * is_faulty}" tabindex="-1"><title>{escape(hint)}</title>'
            f'<rect x="{x - band / 2:.2f}" y="0" width="{band:.2f}" height="{_BOTTOM + 8}"/>'
            f'<circle cx="{x}" cy="{scale.y(kernel.error)}" r="{4.5 if is_faulty else 3.5 if width > 8 else 2}"/></a>'
        )
    label = "Error and drift of each kernel, in the order in which they ran"
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{label}">\n' + "\n".join(parts) + "\n</svg>"
