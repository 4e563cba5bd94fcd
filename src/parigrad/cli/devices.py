"""`parigrad devices`: what is present, and how to get what is not."""

import importlib

from parigrad.backends import PROVIDERS, backend_for, current_device, failures, forget_failed_self_tests
from parigrad.core.devices import Device, as_device
from parigrad.core.errors import Error
from parigrad.core.text import format_bytes, printable


def devices() -> None:
    """List each device with its memory, features and driver, and say why the others are absent.

    A GPU that has failed its self-test takes it again.
    """
    # Drivers fail in ways of their own, and this is the command that people run to find out why: it catches them all.
    default, complaint = None, None
    try:
        forget_failed_self_tests()
        default = current_device()
    except Exception as error:
        complaint = _reason(error)
    for kind in sorted(PROVIDERS):
        try:
            provider = importlib.import_module(PROVIDERS[kind])
            present = [as_device(f"{kind}:{ordinal}") for ordinal in range(provider.count())]
            software = [device for device in present if kind == "webgpu" and provider.is_software(device)]
            if not present:
                _show(kind, f"absent: {provider.why_absent()}")
        except Exception as error:
            _show(kind, f"failed to load: {_reason(error)}")
            continue
        for device in present:
            _show_device(device, ["default"] * (device is default) + ["software"] * (device in software))
    if complaint is not None:
        _show("default", f"none: {complaint}")


def _show_device(device: Device, marks: list[str]) -> None:
    if device in failures:  # Opening it could crash this process too.
        _show(device, f"not the default: {failures[device]}")
        return
    suffix = f" ({', '.join(marks)})" if marks else ""
    try:
        backend = backend_for(device)
        total = backend.total_bytes()
    except Exception as error:
        _show(device, f"failed to open{suffix}: {_reason(error)}")
        return
    _show(device, backend.description + suffix)
    _show("", f"memory    {'not reported by the driver' if total is None else format_bytes(total)}")
    _show("", f"features  {', '.join(backend.features) or 'none of the optional ones'}")
    _show("", f"driver    {backend.driver}")


def _reason(error: Exception) -> str:
    text = " ".join(str(error).split())
    return text if isinstance(error, Error) else f"{type(error).__name__}: {text.rstrip('.')}. Reinstall its driver."


def _show(label: str, text: str) -> None:
    print(f"{label:<9} {printable(text)}", flush=True)
