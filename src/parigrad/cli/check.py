"""`parigrad check`: the op table as a pass matrix, every plan of a script, or an ONNX model on each device."""

import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from parigrad.arrays.control import default_device
from parigrad.backends import available, backend_for, present_devices
from parigrad.cli.display import Display, show_error
from parigrad.cli.options import nonempty_path, positive_count
from parigrad.cli.scripts import readable_script, run_script
from parigrad.core.devices import Device
from parigrad.core.errors import ArgumentError, Error, IndexingError, ShapeError
from parigrad.core.text import counted, printable
from parigrad.graph.node import ArrayType
from parigrad.parity import vetting
from parigrad.parity.op_cases import Case
from parigrad.parity.report import Report, joined
from parigrad.parity.wording import shortened

SETTINGS = {"allow_interspersed_args": False}  # What follows the script is the script's.
_MAX_FAILURES = 20
_TABLE, _SCRIPT, _MODEL = "For the op table", "For a script", "For an ONNX model"
_SCRIPTS_OPTIONS = "--html", "--json", "--reproducer", "--device", "--every"


def _is_model(file: str | Path) -> bool:
    return Path(file).suffix.lower() == ".onnx"


class CheckCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """A model takes no arguments, so our options may follow it."""
        file = self.make_parser(ctx).parse_args(list(args))[0].get("script")
        ctx.allow_interspersed_args = isinstance(file, str) and _is_model(file)
        return super().parse_args(ctx, args)


def _note(label: str, text: str) -> None:
    Display(as_json=False).note(label, text)


class _Files(NamedTuple):
    html: Path | None
    json: Path | None
    reproducer: Path | None

    def write(self, report: Report) -> None:
        if self.html is not None:
            report.write_html(self.html)
            _note("page", str(self.html))
        if self.json is not None:
            report.write_json(self.json)
            _note("json", str(self.json))
        if self.reproducer is not None and report.ok:
            _note("script", "no reproducer was written, since there is no fault")
        elif self.reproducer is not None:
            report.write_reproducer(self.reproducer)
            _note("script", f"{self.reproducer} reproduces the first fault")


def check(
    script: Annotated[
        Path | None,
        Argument(
            help="A Python script, which runs unchanged, or an .onnx model.", parser=nonempty_path, metavar="FILE"
        ),
    ] = None,
    arguments: Annotated[
        list[str] | None, Argument(help="The script's own. Our options go before the script.", metavar="ARGS...")
    ] = None,
    device: Annotated[
        list[str] | None,
        Option(help="A device to check (may be repeated), or the script's default.", metavar="<name>"),
    ] = None,
    html: Annotated[
        Path | None, Option(help="Write the report as a page.", parser=nonempty_path, metavar="<path>")
    ] = None,
    json: Annotated[
        Path | None, Option(help="Write the report as JSON.", parser=nonempty_path, metavar="<path>")
    ] = None,
    reproducer: Annotated[
        Path | None, Option(help="Write a script that shows the first fault.", parser=nonempty_path, metavar="<path>")
    ] = None,
    op: Annotated[
        list[str] | None, Option(help="Only this op (may be repeated).", metavar="<name>", rich_help_panel=_TABLE)
    ] = None,
    full: Annotated[bool, Option("--full", help="Every sample in every dtype.", rich_help_panel=_TABLE)] = False,
    every: Annotated[
        int | None,
        Option(help="Check a plan again after so many runs.", callback=positive_count, rich_help_panel=_SCRIPT),
    ] = None,
    size: Annotated[
        list[str] | None,
        Option(help="A named size, such as batch=4 (may be repeated).", metavar="<name=n>", rich_help_panel=_MODEL),
    ] = None,
    inputs: Annotated[
        Path | None,
        Option(
            help="An .npz or safetensors file with some or all inputs, by name.",
            parser=nonempty_path,
            metavar="<path>",
            rich_help_panel=_MODEL,
        ),
    ] = None,
    seed: Annotated[
        int | None,
        Option(help="Of the inputs that are drawn.", min=0, max=2**31 - 1, show_default="0", rich_help_panel=_MODEL),
    ] = None,
) -> None:
    """Check against float64 every op on this machine's devices, or every kernel of a script or an ONNX model."""
    files, names = _Files(html, json, reproducer), list(dict.fromkeys(device or []))
    _refuse_clashes(files, script, inputs)
    is_model = script is not None and _is_model(script)
    if every is not None and (script is None or is_model):
        raise typer.BadParameter("it needs a script.", param_hint="'--every'")
    if (op or full) and script is not None:
        cure = f"Leave out the {'model' if is_model else 'script'}."
        raise typer.BadParameter(f"it is for the op table. {cure}", param_hint="'--op' or '--full'")
    for name, value in (("size", size or None), ("inputs", inputs), ("seed", seed)):
        if value is not None and not is_model:
            raise typer.BadParameter("it needs an .onnx model.", param_hint=f"'--{name}'")
    if script is None:
        is_right = _check_table(_chosen_cases(op or [], full), _devices(names), full, files)
    elif is_model:
        if arguments:
            raise typer.BadParameter(f"{arguments[0]}. Name one model, and give its inputs with --inputs.")
        is_right = _check_model(script, _sizes(size or []), inputs, seed or 0, _devices(names), files)
    else:
        if names[1:]:
            raise typer.BadParameter("a script has one default device. Name one.", param_hint="'--device'")
        script = readable_script(script)
        for name in names:
            available(name)
        is_right = _check_script(script, arguments or [], names[0] if names else None, every, files)
    raise typer.Exit(0 if is_right else 1)


def _devices(names: Sequence[str]) -> Sequence[Device]:
    return list(dict.fromkeys(map(available, names))) or present_devices()


def _sizes(settings: Sequence[str]) -> dict[str, int]:
    sizes = {}
    for setting in settings:
        name, _, value = setting.rpartition("=")
        if not (name and value.isdecimal() and len(value) < 10):
            cure = "Give a name and a whole number of up to 9 digits, as in batch=4."
            raise typer.BadParameter(f"{setting}. {cure}", param_hint="'--size'")
        sizes[name] = int(value)
    return sizes


def _refuse_clashes(files: _Files, *read: Path | None) -> None:
    taken = [os.path.realpath(file) for file in read if file is not None]
    for name, file in files._asdict().items():
        if file is None:
            continue
        if file.is_dir() or os.path.realpath(file) in taken:
            reason = "a folder" if file.is_dir() else "named twice in this command"
            raise typer.BadParameter(f"{file} is {reason}. Name another file.", param_hint=f"'--{name}'")
        taken.append(os.path.realpath(file))


def _chosen_cases(names: Sequence[str], full: bool) -> dict[str, list[Case]]:
    cases = vetting.cases_by_op(full)
    if unknown := [name for name in names if name not in cases]:
        raise typer.BadParameter(f"{unknown[0]}. Use one of: {', '.join(sorted(cases))}.", param_hint="'--op'")
    return {name: cases[name] for name in sorted(set(names) or cases)}


def _check_table(cases: dict[str, list[Case]], wanted: Sequence[Device], full: bool, files: _Files) -> bool:
    devices = [device for device in wanted if _opens(device)]
    if not devices:
        return False

    def show(name: str, count: object, cells: Sequence[str]) -> None:
        print(f"{name:<17} {count:>5}   {''.join(f'{cell:<14}' for cell in cells)}".rstrip(), flush=True)

    print()
    show("op", "cases", devices)
    failures: list[vetting.Failure] = []
    for name, chosen in cases.items():
        outcomes = [vetting.vet(chosen, device, full) for device in devices]
        failures += [failure for outcome in outcomes for failure in outcome.failures]
        cells = [
            f"{len(x.failures)} FAILED" if x.failures else "pass (host)" if x.used_host else "pass" for x in outcomes
        ]
        show(name, len(chosen), cells)
    print()
    for case, device, reason, in_gradient, _ in failures[:_MAX_FAILURES]:
        what = f"{'the gradient of ' * in_gradient}{case.op.name}, sample {case.number}, {case.dtype}"
        print(f"FAILED on {device}: {what}\n    {printable(shortened(reason, 400))}")
    if failures[_MAX_FAILURES:]:
        print(f"and {len(failures) - _MAX_FAILURES:,} more. To see those of one op, use --op.")
    total = sum(map(len, cases.values()))
    for device in devices:
        _note(device, f"{total - sum(x.device is device for x in failures):,} of {counted(total, 'case')} pass")
    if any(files):
        _write_failures(failures[:_MAX_FAILURES], files)
    return not failures and len(devices) == len(wanted)


def _opens(device: Device) -> bool:
    try:
        backend = backend_for(device)
    except Exception as error:  # Drivers fail in ways of their own, and the other devices can still be checked.
        show_error(f"{device} failed to open: {type(error).__name__}: {error}. See: parigrad devices")
        return False
    _note(device, f"{backend.description}; {backend.driver}")
    return True


def _write_failures(failures: Sequence[vetting.Failure], files: _Files) -> None:
    reports = [vetting.checked(x.case, x.device, x.in_gradient) for x in failures if not x.has_crashed]
    if faulty := [report for report in reports if not report.ok]:
        files.write(joined(faulty))
    else:
        _note("files", f"none was written, since {'no single kernel shows these failures' if failures else 'all pass'}")


def _check_model(
    path: Path, sizes: dict[str, int], inputs_file: Path | None, seed: int, wanted: Sequence[Device], files: _Files
) -> bool:
    from parigrad.frontends.onnx.module import from_onnx
    from parigrad.io.arrays import load
    from parigrad.parity.onnx_inputs import sample_inputs
    from parigrad.parity.onnx_models import check_model

    with default_device("cpu"):
        try:
            model = from_onnx(path)
        except ArgumentError as error:  # It has a line for each thing that we lack.
            print("error:", printable(str(error), keep="\n"), file=sys.stderr)
            return False
        given = {} if inputs_file is None else load(inputs_file)
        inputs, sizes = sample_inputs(model, given, sizes, seed)
    for name, (values, origin) in inputs.items():
        _note("input", f"{name}: {ArrayType(values.shape, values.dtype)}, {origin}")
    if sizes:
        _note("sizes", ", ".join(f"{name}={n}" for name, n in sizes.items()))
    reports, is_right = [], True
    for device in wanted:
        if not _opens(device):
            is_right = False
            continue
        try:
            report, problems = check_model(model, {name: x.values for name, x in inputs.items()}, device, seed)
        except Error as error:
            is_guess = inputs.keys() - given.keys() and isinstance(error, ShapeError | IndexingError | ArgumentError)
            cure = " If the drawn inputs do not suit the model, set --size or give --inputs." if is_guess else ""
            problems = [f"the model could not be checked: {error}{cure}"]
        else:
            print(f"\n{report}\n", flush=True)
            reports.append(report)
        for problem in problems:
            show_error(f"on {device}, {problem}")
        is_right &= not problems
    if reports:
        files.write(joined(reports))
    return is_right and all(reports)


def _check_script(script: Path, arguments: Sequence[str], device: str | None, every: int | None, files: _Files) -> bool:
    from parigrad.parity.watching import Watch  # It imports the passes, which the other commands may never need.

    watch, earlier_threads, was_interrupted = Watch(every), set(threading.enumerate()), False
    try:
        with watch.watching():
            failure = run_script(script, arguments, device)
    except KeyboardInterrupt:  # It is how one ends a long training once its plans have run.
        failure, was_interrupted = "was interrupted", True
    report = joined(watch.reports)
    if watch.reports:
        print(f"\n{counted(len(watch.reports), 'plan')} checked:\n{report}", flush=True)
        files.write(report)
    elif not failure and not watch.failures:
        _note("warning", "the script ran no kernel, so nothing was checked. Work is lazy: print or pg.eval a result.")
    if fallbacks := getattr(sys.modules.get("parigrad.frontends.torch.backend"), "fallbacks", None):
        _note("warning", f"these ops ran in PyTorch, and were not checked: {', '.join(sorted(fallbacks))}")
    if any(not thread.daemon for thread in set(threading.enumerate()) - earlier_threads):
        _note("warning", "the script left threads running, and their later work is not checked. Join them.")
    if ours := [x for x in arguments if x.partition("=")[0] in _SCRIPTS_OPTIONS]:
        _note("note", f"{ours[0]} went to the script. If it was meant for this command, put it before the script.")
    if watch.failures:
        show_error(f"{counted(len(watch.failures), 'plan')} could not be checked. The first: {watch.failures[0]}")
    if failure:
        show_error(f"{script.name} {failure}, so only what it ran until then was checked.")
    if was_interrupted:
        raise typer.Exit(130)
    return report.ok and not failure and not watch.failures
