"""What surrounds the work of every command."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer

from densenas.cli.options import seconds
from densenas.cli.terminal import TerminalSession, results_only, say
from densenas.errors import Stopped

OUT_OF_TIME = 75
"""EX_TEMPFAIL, the customary status for 'try again'."""


@contextmanager
def working(max_time: str | None = None) -> Iterator[TerminalSession]:
    session = TerminalSession(seconds(max_time))
    try:
        with session.listening(), results_only():
            yield session
    except Stopped as stop:
        session.close_bar()
        again = f" To go on, repeat the command with --run {session.run}" if session.run else ""
        say(f"{stop}{again}", stderr=True)
        raise typer.Exit(128 + session.signal if session.signal else OUT_OF_TIME) from None
    finally:
        session.close_bar()
