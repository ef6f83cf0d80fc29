"""What a benchmark run found, and its stored form."""

import json
import os
from dataclasses import asdict, dataclass, fields

from raymesh._bench.plot import plot
from raymesh._bench.row import Row
from raymesh._public_names import public
from raymesh.errors import ConfigError

_FORMAT_VERSION = 1


@public
@dataclass(frozen=True, repr=False)
class BenchResult:
    """`notes` say what was left out and why, and `machine` describes the driver's."""

    rows: tuple[Row, ...]
    notes: tuple[str, ...]
    machine: dict[str, str]

    def to_json(self) -> str:
        return json.dumps({"version": _FORMAT_VERSION, **asdict(self)}, indent=2)

    @classmethod
    def from_json(cls, text: str) -> "BenchResult":
        try:
            stored = json.loads(text)
            if (version := stored["version"]) == _FORMAT_VERSION:
                rows = (Row(*(row[field.name] for field in fields(Row))) for row in stored["rows"])
                return cls(tuple(rows), tuple(stored["notes"]), stored["machine"])
        except (ValueError, KeyError, TypeError) as error:
            raise ConfigError(f"this isn't the JSON of a benchmark run: {error!r}") from error
        raise ConfigError(
            f"this benchmark has format version {version!r}, "
            f"and this raymesh reads {_FORMAT_VERSION}: upgrade raymesh"
        )

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw throughput against size, in the format that the file's extension names."""
        plot(self.rows, path)

    def __repr__(self) -> str:
        from raymesh._bench.table import as_text

        return as_text(self.rows, self.notes)
