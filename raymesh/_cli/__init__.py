"""The `raymesh` command."""

import importlib
import logging
import sys
from typing import Any

import click
import structlog

from raymesh.errors import RaymeshError

# Each is in a module of its name, loaded on demand so that none pays for another's imports.
_COMMANDS = ("bench", "doctor", "stacks", "status")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"{__name__}.{cmd_name}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except RaymeshError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="raymesh")
@click.option("-v", "--verbose", is_flag=True, help="Log every event, not only warnings.")
def main(verbose: bool) -> None:
    """Elastic worker groups and fast tensor transports on Ray."""
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="%H:%M:%S", utc=False),
            structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty()),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(
            logging.INFO if verbose else logging.WARNING
        ),
        # Stdout is for results. A progress bar replaces sys.stderr, so look it up each time.
        logger_factory=lambda *_: structlog.PrintLogger(sys.stderr),
    )
