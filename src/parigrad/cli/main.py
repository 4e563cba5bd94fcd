"""The `parigrad` command: its subcommands, and how their failures reach the user."""

import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from parigrad import __version__
from parigrad.cli.check import SETTINGS, check
from parigrad.cli.devices import devices
from parigrad.cli.display import show_error
from parigrad.cli.generate import generate
from parigrad.cli.train import train
from parigrad.core.errors import Error

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
app.command()(train)
app.command(context_settings=SETTINGS)(check)
app.command()(generate)
app.command()(devices)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"parigrad {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    """Train and run models on a CPU or a GPU, and check its numbers."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Gives the exit status: 2 for a bad command line, 130 for Ctrl-C, and 1 for any other failure."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # A sample may hold what the console cannot encode.
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        return typer.main.get_command(app).main(arguments, "parigrad", standalone_mode=False) or 0
    except typer.TyperException as error:
        command = getattr(getattr(error, "ctx", None), "command_path", "parigrad")
        message = " ".join(error.format_message().split())
        show_error(f"{message}{'' if message.endswith(('.', '?', ')')) else '.'} See: {command} --help")
        return 2
    except Error as error:
        show_error(str(error))
    except MemoryError:
        show_error("out of memory on the host. Use less text, or a smaller batch or model.")
    except OSError as error:
        show_error(f"{error}. Check that the disk has room and that the output can be written.")
    return 1
