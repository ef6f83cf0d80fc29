"""Layouts and plans as bytes, named by their digests."""

import io
import pickle
import zlib
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Document:
    """A layout or a plan. It goes by its digest wherever the other end may have it already."""

    digest: str
    data: bytes

    @staticmethod
    def of(content: Any) -> "Document":
        file = io.BytesIO()
        pickler = pickle.Pickler(file, 5)
        pickler.fast = True  # Without a memo, equal contents give equal bytes in every process.
        pickler.dump(content)
        return Document(digest_of(file.getbuffer()), zlib.compress(file.getbuffer(), 1))

    def read(self) -> Any:
        return pickle.loads(zlib.decompress(self.data))


def digest_of(data: bytes | memoryview) -> str:
    import xxhash

    return xxhash.xxh3_128_hexdigest(data)
