"""The package's log and warnings, on standard error."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = "warning: " * (record.levelno >= logging.WARNING)
        print(level + record.getMessage(), file=sys.stderr)


def show_messages() -> None:
    """For the rest of the process, as a script wants it."""
    logger = logging.getLogger("relvit_keras")
    logger.handlers, logger.propagate = [_StandardError()], False
    logger.setLevel(logging.INFO)
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)


@contextmanager
def showing_messages() -> Iterator[None]:
    """The same for one command, which a program may have called."""
    logger = logging.getLogger("relvit_keras")
    handlers, propagate, level = logger.handlers, logger.propagate, logger.level
    try:
        with warnings.catch_warnings():
            show_messages()
            yield
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)
