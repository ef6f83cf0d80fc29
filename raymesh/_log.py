"""Structured logging that stays quiet in a program that configures none."""

import logging
import sys
import traceback
from typing import Any

_standard = logging.getLogger("raymesh")


class Log:
    """Bound context for events, which follow whatever configuration holds when they happen."""

    def __init__(self, **context: Any) -> None:
        self.context = context

    def bind(self, **context: Any) -> "Log":
        return Log(**self.context | context)

    def info(self, event: str, **fields: Any) -> None:
        self._log(logging.INFO, event, fields)

    def warning(self, event: str, **fields: Any) -> None:
        self._log(logging.WARNING, event, fields)

    def task_failed(self, error: BaseException) -> None:
        self.warning("a task failed", traceback="".join(traceback.format_exception(error)))

    def _log(self, level: int, event: str, fields: dict[str, Any]) -> None:
        """structlog's own default prints every level to stdout, and `logging` only warnings."""
        # Only a program that has imported it can have configured it, and the import is slow.
        if "structlog" in sys.modules:
            import structlog

            if structlog.is_configured():
                logger = structlog.get_logger("raymesh").bind(**self.context)
                (logger.info if level == logging.INFO else logger.warning)(event, **fields)
                return
        if _standard.isEnabledFor(level):
            pairs = " ".join(f"{key}={value!r}" for key, value in (self.context | fields).items())
            _standard.log(level, f"raymesh: {event} {pairs}".rstrip())
