"""A result kept in the cache only to save time. A stale or damaged one counts as absent."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from fms_fsdp.runtime import files

_SEAL_BYTES = 16


@dataclass(frozen=True)
class Memo:
    path: Path
    stamp: str | None  # changes with what the result was made from; None keeps nothing

    def read(self) -> bytes | None:
        with suppress(OSError), self.path.open("rb", buffering=0) as file:
            seal, content = file.read(_SEAL_BYTES), file.readall()
            if seal == self._seal(content):
                return content
        return None

    def write(self, content: bytes) -> None:
        if self.stamp is None:
            return
        # A cache that has all its indexes may be read-only.
        with suppress(OSError), files.replacing(self.path, sync=False) as file:
            file.write(self._seal(content))
            file.write(content)

    def _seal(self, content: bytes) -> bytes:
        digest = xxhash.xxh3_128(str(self.stamp).encode())
        digest.update(content)
        return digest.digest()
