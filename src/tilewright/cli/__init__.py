"""The command line. Each command is the function `command` in the module of its name.

These modules import the compiler only inside their functions, so that `--help` answers at once.
"""

from __future__ import annotations

import errno
import importlib
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import typer
from typer.core import TyperCommand

import tilewright
from tilewright.core.diagnostics import TilewrightError, log, printable
from tilewright.core.packages import explaining_missing_packages

_MAIN = ("check", "compile", "run", "validate", "bench", "quantize", "simulate", "map", "explore", "targets")
_COMMANDS = (*_MAIN, "cmake", "dependences", "docs", "optimize", "picture")
_CMAKE_FOLDER = Path(tilewright.__file__).with_name("cmake")
_SINGLE_FILES = {
    "calibration": "Put the files in one folder, and give that.",
    "target": "Run the command once for each target.",
    "schedule": "Keep one. --mapping is the same option.",
    "tuning": "Keep one.",
    "samples": "Put the files in one folder, and give that.",
}


class _Notices(logging.Handler):
    """Prints each notice once, since a command may read a file several times. Progress shows only on a terminal."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = printable(record.getMessage())
        if record.levelno < logging.WARNING:
            if sys.stderr.isatty():
                print(text, file=sys.stderr, flush=True)
        elif text not in self._said:
            self._said.add(text)
            print(f"notice: {text}", file=sys.stderr, flush=True)


class _Command(TyperCommand):
    """Refuses a second file for an option that takes one, since the first would be dropped."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for option in given:
            if option.name in _SINGLE_FILES and not option.multiple and given.count(option) > 1:
                raise TilewrightError("is given twice", option.opts[0], _SINGLE_FILES[option.name])
        return super().parse_args(ctx, args)


def _answer(flag: str, text: str, explanation: str) -> Any:
    """An option that prints `text` in place of running a command."""

    def show(wanted: bool) -> None:
        if wanted:
            print(text)
            raise typer.Exit

    return typer.Option(False, flag, callback=show, is_eager=True, help=explanation)


def _root(
    version: bool = _answer("--version", f"tilewright {tilewright.__version__}", "Show the version."),
    cmake_dir: bool = _answer("--cmake-dir", _CMAKE_FOLDER.as_posix(), "Show where the CMake package is."),
) -> None:
    """Compiles ONNX and TFLite models, and loop nests in C or Python, to readable C++, and predicts their cost."""


def build_app() -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    for name in _COMMANDS:
        command = importlib.import_module(f"{__name__}.{name}").command
        app.command(name, short_help=command.__doc__, cls=_Command)(command)
    return app


def _terminate(number: int, frame: object) -> NoReturn:
    sys.exit(128 + number)  # unwinds, so that drafts are removed


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Exits with 0 when done, 1 when `check` or `validate` finds problems, and 2 on bad input."""
    handler, level = _Notices(), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    if arguments is None:
        signal.signal(signal.SIGTERM, _terminate)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            with explaining_missing_packages():
                build_app()(arguments, prog_name="tilewright")
        finally:
            sys.stdout.flush()
    except TilewrightError as error:
        for problem in error.problems:
            print(f"error: {printable(str(problem))}", file=sys.stderr)
        sys.exit(2)
    except MemoryError:
        print("error: out of memory\n  Use a smaller input shape, or raise the limit on memory.", file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:
        os._exit(141)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        print(f"error: the results cannot be written: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(2)  # An ordinary exit would try to write them again.
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    sys.exit(0)
