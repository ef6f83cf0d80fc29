"""Structured logging that stays quiet in a program that configures none."""

import logging
import traceback
from collections.abc import MutableMapping
from typing import Any

import structlog

_standard = logging.getLogger("raymesh")


def _render(_logger: Any, _level: str, event: MutableMapping[str, Any]) -> str:
    fields = " ".join(f"{key}={value!r}" for key, value in event.items() if key != "event")
    return f"raymesh: {event['event']} {fields}".rstrip()


# structlog's own default prints every level to stdout; `logging` shows warnings only.
_unconfigured = structlog.wrap_logger(
    _standard,
    processors=[structlog.stdlib.filter_by_level, _render],
    wrapper_class=structlog.stdlib.BoundLogger,
)


class Log:
    """Bound context for events, which follow whatever configuration holds when they happen."""

    def __init__(self, **context: Any) -> None:
        self.context = context

    def bind(self, **context: Any) -> "Log":
        return Log(**self.context | context)

    def info(self, event: str, **fields: Any) -> None:
        self._logger().info(event, **fields)

    def warning(self, event: str, **fields: Any) -> None:
        self._logger().warning(event, **fields)

    def task_failed(self, error: BaseException) -> None:
        self.warning("a task failed", traceback="".join(traceback.format_exception(error)))

    def _logger(self) -> Any:
        logger = structlog.get_logger("raymesh") if structlog.is_configured() else _unconfigured
        return logger.bind(**self.context)
