"""The command as a process: its standard streams, its signals, its errors and its end."""

import contextlib
import io
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any, TypeVar

import typer
from rich.console import Console

from ..configs.errors import SetupError

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

Command = TypeVar("Command", bound=Callable[..., Any])
CANNOT_GO_ON, STOPPED = 2, 130  # exit statuses

_ECHO_S = 1  # `timeout` and other wrappers deliver one signal twice.
_REPEAT_S = 0.05
_PORTABLE_COMMANDS = {"cache", "devices", "scale", "stats"}  # The others lock files, as only POSIX systems can.


class _Stop:
    """The first SIGINT or SIGTERM raises `KeyboardInterrupt`, and a later one cuts the clean-up short."""

    def __init__(self) -> None:
        self._asked_at_s: float | None = None

    @property
    def was_asked(self) -> bool:
        return self._asked_at_s is not None

    def listen(self) -> None:
        signal.signal(signal.SIGTERM, self._on_signal)
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as it is in a shell's background job
            signal.signal(signal.SIGINT, self._on_signal)
        sys.unraisablehook = self._on_unraisable

    def _on_signal(self, *_: object) -> None:
        if self._asked_at_s is None:
            self._asked_at_s = time.monotonic()
            # The signal may have ended Ray's daemons too, which its C++ would lament. We write to a copy of stderr.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            raise KeyboardInterrupt
        if time.monotonic() - self._asked_at_s > _ECHO_S:
            os._exit(STOPPED)

    def _on_unraisable(self, unraisable: "sys.UnraisableHookArgs") -> None:
        """An interrupt that lands in a finalizer goes nowhere, so it is sent again."""
        if unraisable.exc_type is KeyboardInterrupt:
            threading.Timer(_REPEAT_S, self._repeat).start()
        else:
            sys.__unraisablehook__(unraisable)

    def _repeat(self) -> None:
        self._asked_at_s = None
        os.kill(os.getpid(), signal.SIGTERM)


stop = _Stop()


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console.print(self.format(record))


@contextlib.contextmanager
def _user_errors() -> Iterator[None]:
    """Prints notices, and turns any failure or a request to stop into one line and an exit status."""
    logging.getLogger("prefill_pool").handlers = [_ConsoleHandler()]
    try:
        yield
    except typer.Exit:
        raise
    except BaseException as error:
        if isinstance(error, SystemExit) and error.code != 1 and not isinstance(error.code, str):
            raise
        # Libraries turn an interrupt into errors of their own, above all while they are imported.
        if isinstance(error, KeyboardInterrupt) or stop.was_asked:
            console.print("Stopped. Answers so far are saved: run the same command to go on.")
            raise typer.Exit(STOPPED) from None
        if isinstance(error, SetupError | OSError):
            console.print(f"error: {error}")
        elif "--verbose" in sys.argv or os.environ.get("PREFILL_POOL_VERBOSE"):
            traceback.print_exc()
        else:
            console.print(f"error: unexpected {error!r}; PREFILL_POOL_VERBOSE=1 shows where")
        raise typer.Exit(CANNOT_GO_ON) from None


class Program(typer.Typer):
    def command(self, *arguments: Any, **options: Any) -> Callable[[Command], Command]:
        register = super().command(*arguments, **options)
        return lambda function: register(_user_errors()(function))

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if not options.get("standalone_mode", True):  # The process is the caller's.
            return super().__call__(*arguments, **options)
        status: Any = 0
        try:
            try:
                _check_system(sys.argv[1:])
                stop.listen()
                _secure_streams()
                super().__call__(*arguments, **options)
            finally:
                for number in (signal.SIGINT, signal.SIGTERM):  # Nothing is left to stop.
                    signal.signal(number, signal.SIG_IGN)
        except SystemExit as end:
            status = end.code
        except KeyboardInterrupt:
            status = STOPPED
        except OSError as error:  # Help, say, was written to a full disk.
            print(f"error: {error}", file=sys.stderr)
            status = CANNOT_GO_ON
        if stop.was_asked or status == CANNOT_GO_ON:
            # Python would wait for threads that are stuck in a download, or in a Ray that is gone.
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            os._exit(status)
        sys.exit(status)


def _check_system(words: list[str]) -> None:
    is_portable = not words or words[0] in {*_PORTABLE_COMMANDS, "--version"} or "--help" in words
    is_portable &= "--help" in words or words[1:2] not in (["warm"], ["export"])  # These two of `cache` run a pool.
    if not is_portable and not find_spec("fcntl"):
        raise OSError("Windows is not supported: prefill-pool runs on Linux, so use WSL 2 or a Linux container")


class _Stream(io.FileIO):
    """Drops what it cannot write for a reason that is no failure of the command."""

    def __init__(self, descriptor: int, harmless: type[OSError]) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._harmless = harmless

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except self._harmless:
            return len(data)


def _secure_streams() -> None:
    """A run goes on though nobody reads its progress, and a result may be cut short by `| head`."""
    # The next file to be opened would take a closed stream's number, and get what libraries print.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = _text(_Stream(1, BrokenPipeError), like=sys.stdout)
    sys.stderr = _text(_Stream(os.dup(2), OSError), like=sys.stderr)


def _text(stream: _Stream, like: Any) -> io.TextIOWrapper:
    encoding, errors = (like.encoding, like.errors) if like else ("utf-8", "replace")
    return io.TextIOWrapper(io.BufferedWriter(stream), encoding, errors, line_buffering=True)
