"""The `densenas` program: its commands, and what becomes of their errors."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import densenas
from densenas.cli import compressing, images, models, run_commands
from densenas.cli.terminal import say
from densenas.errors import DenseNASError, Diverged, first_line, is_out_of_memory

MISTAKE, FAULT = 2, 1

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (
    *(run_commands.run, run_commands.search, run_commands.derive, run_commands.retrain),
    *(run_commands.compare, run_commands.tune, images.evaluate, images.upscale, models.plot),
    *(run_commands.report, models.export, models.info, models.spaces, models.models),
    *(compressing.accelerate, compressing.shrink),
):
    app.command()(command)


@app.callback(invoke_without_command=True)
def overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Architecture search for dense connectivity, and post-training compression.

    Example: densenas run
    """
    if version or context.invoked_subcommand is None:
        say(densenas.__version__ if version else context.get_help())
        raise typer.Exit


def execute(arguments: Sequence[str]) -> int:
    """Runs a command, and returns its exit status."""
    try:
        return app(list(arguments), prog_name="densenas", standalone_mode=False) or 0
    except typer.TyperException as error:
        return _fail(f"{error.format_message().rstrip('.')}. See --help.", MISTAKE)
    except Diverged as error:
        return _fail(error, FAULT)
    except DenseNASError as error:
        return _fail(error, MISTAKE)
    except (NotADirectoryError, FileExistsError, IsADirectoryError) as error:
        return _fail(f"{error.strerror}: {error.filename}. Give another path.", MISTAKE)
    except OSError as error:
        cause = f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}"
        advice = "What was saved is intact: mend that, and repeat the command."
        return _fail(f"{cause}. {advice}", FAULT)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return _fail(f"{first_line(error)}\nFree some memory, or give another --device.", FAULT)


def main() -> None:
    # A file name or an α that the terminal's encoding lacks is no reason to crash.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    status = execute(sys.argv[1:])
    sys.stdout.flush()
    os.dup2(2, 1)  # What C code has buffered comes out at exit, and must not follow the results.
    sys.exit(status)


def _fail(message: object, status: int) -> int:
    say(f"Error: {message}", "red", stderr=True)
    return status
