"""The `parigrad` command: its subcommands, and how their failures reach the user."""

import io
import sys
import time
from collections.abc import Sequence
from typing import Annotated

import typer

from parigrad import __version__
from parigrad.cli.check import SETTINGS, CheckCommand, check
from parigrad.cli.devices import devices
from parigrad.cli.display import drop_unread_output, show_error
from parigrad.cli.generate import generate
from parigrad.cli.train import train
from parigrad.core.errors import Error
from parigrad.distributed import world

_FIRST_RANK_SECONDS = 3

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
app.command()(train)
app.command(cls=CheckCommand, context_settings=SETTINGS)(check)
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
    """Gives the exit status: 2 for a bad command line, 130 for Ctrl-C, 143 for SIGTERM, and 1 for any other failure."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # A sample may hold what the console cannot encode.
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        return typer.main.get_command(app).main(arguments, "parigrad", standalone_mode=False) or 0
    except typer.TyperException as error:
        command = getattr(getattr(error, "ctx", None), "command_path", "parigrad")
        message = " ".join(error.format_message().split())
        return _fail(f"{message}{'' if message.endswith(('.', '?', ')')) else '.'} See: {command} --help", 2)
    except Error as error:
        return _fail(str(error))
    except MemoryError:
        return _fail("out of memory on the host. Use less text, or a smaller batch or model.")
    except OSError as error:
        drop_unread_output()
        return _fail(f"{error}. Check that the disk has room and that the output can be written.")


def _fail(message: str, status: int = 1) -> int:
    """Under MPI it ends every rank. Most failures strike them all, and then rank 0's message is enough."""
    if (rank := world.joined_rank()) not in (0, None):
        time.sleep(_FIRST_RANK_SECONDS)
    show_error(f"rank {rank}: {message}" if rank else message)
    if rank is not None:
        world.abort(status)
    return status
