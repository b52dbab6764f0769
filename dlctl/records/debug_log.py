"""Sets up `logging`: the run folder's debug log, the output of `-v`, and the masking of secrets.

A module logs what it does with `logging.getLogger(__name__)`, at DEBUG or INFO. The lines that
agents log on their hosts arrive on the logger `dlctl.agent`.
"""

from __future__ import annotations

import contextlib
import logging
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from logging.handlers import RotatingFileHandler
from pathlib import Path

from dlctl.agent.redaction import Redactor
from dlctl.errors import DlctlError

MAX_FILE_BYTES = 5 << 20
"""A full debug log becomes debug.log.1, in place of the one before."""
_MAX_MESSAGE_CHARACTERS = 8000

_FILE_FORMAT = "%(asctime)s %(levelname)s [%(process)d] %(name)s: %(message)s"
_VERBOSE_FORMAT = "%(asctime)s.%(msecs)03d %(name)s: %(message)s"

# Each pattern matches a secret, after a first group that stays.
_SECRET_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"(://)[^\s'\"]+(?=@)",  # https://user:password@host
        r"(://[^\s/'\"]+/)[^\s'\"]+",  # some package indexes put a token in the URL's path
        r"(?i)(\bBearer\s+|\bAuthorization: Basic\s+)[^\s'\"]+",
        r"(?i)((?:token|secret|password|passphrase|credential|signature|\bsig|[_?&-]key|apikey)"
        r"(?:=['\"]?|['\"]: ?['\"]))[^\s&'\"]+",  # HF_TOKEN=x, ?sig=x, 'password': 'x'
        r"(\b(?:hf_|gh[pousr]_|github_pat_|glpat-|pypi-))[\w-]{20,}",
    )
]

_package_logger = logging.getLogger("dlctl")
_redactor = Redactor()
_lock = threading.Lock()
_handlers: list[logging.Handler] = []
_undo_capture = contextlib.ExitStack()


def add_secrets(values: Iterable[str]) -> None:
    """Mask these values in all later log lines, if they have six characters or more."""
    with _lock:
        _redactor.add_secrets(values)


def mask_secrets(text: str) -> str:
    """Replace known secrets, and whatever looks like a token or a password, with `***`."""
    text = _redactor(text)
    for pattern in _SECRET_PATTERNS:
        text = pattern.sub(r"\1***", text)
    return text


@contextlib.contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Append all of this process's dlctl log lines to a file, while the block runs.

    A log that cannot be written never fails a run.
    """
    with contextlib.suppress(OSError):
        path.parent.mkdir(exist_ok=True)
    handler = _DebugFileHandler(
        path,
        maxBytes=MAX_FILE_BYTES,
        backupCount=1,
        encoding="utf-8",
        errors="backslashreplace",
        delay=True,
    )
    handler.setFormatter(logging.Formatter(_FILE_FORMAT))
    with _attached(handler):
        yield


@contextlib.contextmanager
def log_verbosely(print_line: Callable[[str], None]) -> Iterator[None]:
    """Pass each DEBUG and INFO line to `print_line`, while the block runs. This is `-v`.

    Any thread may call `print_line`. Warnings and errors are left out, as they print without `-v`.
    """
    handler = _VerboseHandler(print_line)
    handler.setFormatter(logging.Formatter(_VERBOSE_FORMAT, "%H:%M:%S"))
    with _attached(handler):
        yield


@contextlib.contextmanager
def _attached(handler: logging.Handler) -> Iterator[None]:
    handler.addFilter(_mask_record)
    with _lock:
        if not _handlers:
            _undo_capture.enter_context(_capturing_all_levels())
        _handlers.append(handler)
        _package_logger.addHandler(handler)
    try:
        yield
    finally:
        with _lock:
            _package_logger.removeHandler(handler)
            _handlers.remove(handler)
            if not _handlers:
                _undo_capture.close()
        with contextlib.suppress(OSError):
            handler.close()


@contextlib.contextmanager
def _capturing_all_levels() -> Iterator[None]:
    """Turn on DEBUG, but keep the extra lines from a program that calls `dlctl.train`."""
    level, propagates = _package_logger.level, _package_logger.propagate
    forwarder = _RootForwarder(_package_logger.getEffectiveLevel())
    forwarder.addFilter(_mask_record)
    if propagates:
        _package_logger.addHandler(forwarder)
    _package_logger.propagate = False
    _package_logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        _package_logger.setLevel(level)
        _package_logger.propagate = propagates
        _package_logger.removeHandler(forwarder)


def _mask_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = mask_secrets(record.getMessage())[:_MAX_MESSAGE_CHARACTERS], None
    if record.exc_info:
        record.exc_text = mask_secrets(logging.Formatter().formatException(record.exc_info))
    return True


class _DebugFileHandler(RotatingFileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Drop the line. On a full disk, the default would print a traceback for every line."""
        error = sys.exc_info()[1]
        if isinstance(error, DlctlError):  # a signal handler raised it, and not the write
            raise error


class _VerboseHandler(logging.Handler):
    def __init__(self, print_line: Callable[[str], None]) -> None:
        super().__init__()
        self._print_line = print_line

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            with contextlib.suppress(OSError):  # a closed pipe must not fail the step that logs
                self._print_line(self.format(record))


class _RootForwarder(logging.Handler):
    """Passes records on to the root logger's handlers, as propagation does."""

    def emit(self, record: logging.LogRecord) -> None:
        logging.getLogger().callHandlers(record)
