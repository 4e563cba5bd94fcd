"""Results as a Markdown table."""

from benchmarks.results import OURS


def heading(machine):
    facts = "\n".join(f"- {name}: {value}" for name, value in machine.items())
    return (
        f"{facts}\n\nThe ratio is the best peer's figure over ours: above 1, parigrad leads.\n\n"
        f"| Row | Workload | {OURS} | Peers | Ratio | Problems |\n|---|---|---|---|---|---|"
    )


def figure(value, unit):
    if unit == "bytes":
        return f"{value / 2**30:.2f} GiB" if value >= 2**30 else f"{value / 2**20:.0f} MiB"
    return f"{value:.2f} s" if value >= 1 else f"{value * 1e3:.4g} ms"


def line(row, result):
    shown = {name: figure(value, result.unit) for name, value in result.figures.items()}
    ours = shown.pop(OURS, "")
    peers = ", ".join(f"({name} {text})" if name in result.asides else f"{name} {text}" for name, text in shown.items())
    ratio = "" if result.ratio is None else f"{result.ratio:.2f}"
    return (
        f"| {row} | {result.workload} | {ours} | {peers} | {ratio} | {'; '.join(result.problems).replace('|', '/')} |"
    )
