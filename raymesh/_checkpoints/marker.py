"""How a member learns whether it shares the driver's checkpoint directory."""

import secrets
from typing import NamedTuple

from raymesh._checkpoints.folder import Folder
from raymesh.errors import ConfigError


class Marker(NamedTuple):
    """A file with a new name. A process that sees it shares the directory."""

    directory: Folder
    name: str

    @staticmethod
    def new(directory: Folder) -> "Marker":
        return Marker(directory, _new_name())

    def problem(self) -> str | None:
        """Why this process can't write parts of a checkpoint, if it can't. It blocks."""
        try:
            (self.directory / self.name).facts()
        except (FileNotFoundError, NotADirectoryError):
            return f"{self.directory} isn't shared with the driver"
        except (OSError, ConfigError) as error:
            return f"{self.directory} can't be read: {error}"
        try:
            probe = _new_name()
            self.directory.note(probe)
            self.directory.remove(probe)
        except OSError as error:
            return f"{self.directory} can't be written to: {error}"
        return None


def _new_name() -> str:
    return f"writer-{secrets.token_hex(8)}.marker"
