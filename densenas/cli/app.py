"""The `densenas` program: its commands, and what becomes of their errors."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import densenas
from densenas.cli import reporting, shipped, training, tuning, using
from densenas.cli.terminal import say
from densenas.errors import DenseNASError, Diverged

MISTAKE, FAULT = 2, 1

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (
    training.run,
    training.search,
    training.derive,
    training.retrain,
    training.compare,
    tuning.tune,
    using.evaluate,
    using.upscale,
    using.plot,
    reporting.report,
    using.export,
    using.info,
    using.spaces,
    shipped.models,
):
    app.command()(command)


@app.callback(invoke_without_command=True)
def overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Find which connections of a densely connected network are worth their cost.

    Example: densenas run
    """
    if version:
        say(densenas.__version__)
        raise typer.Exit
    if context.invoked_subcommand is None:
        say(context.get_help())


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
        return _fail(
            f"{cause}. What was saved is intact: mend that, and repeat the command.", FAULT
        )


def main() -> None:
    # A file name or an α that the terminal's encoding lacks is no reason to crash.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(execute(sys.argv[1:]))


def _fail(message: object, status: int) -> int:
    say(f"Error: {message}", "red", stderr=True)
    return status
