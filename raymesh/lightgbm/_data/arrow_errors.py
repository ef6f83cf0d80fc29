"""Reporting Arrow's errors about a URI without its keys, tokens and signatures."""

from collections.abc import Iterator
from contextlib import contextmanager

from raymesh._redaction import without_secrets_of
from raymesh.errors import ConfigError


@contextmanager
def as_config_error(problem: str, *, location: str = "", hint: str = "") -> Iterator[None]:
    """Reports an error of a file system or of Arrow, which may quote the URI `location`.

    The new error doesn't refer to the old one, so no tool that prints causes can reach that.
    """
    import pyarrow as pa

    try:
        yield
    except ConfigError:
        raise
    except (OSError, ImportError, ValueError, pa.ArrowException) as error:
        refusal = ConfigError(f"{problem}: {without_secrets_of(location, str(error))}{hint}")
        try:
            raise refusal from None
        finally:
            refusal.__context__ = None
