"""A source's indexed files as one table, which the cache keeps so that a start only reads it."""

import io
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fms_fsdp.data.cache import Cache, IndexedFile, indexed_files
from fms_fsdp.data.formats.documents import Reading
from fms_fsdp.data.index import Summary
from fms_fsdp.data.listing import Entry
from fms_fsdp.data.memo import Memo
from fms_fsdp.data.survey import Survey
from fms_fsdp.data.tokenizer import Tokenizer
from fms_fsdp.runtime import files

_COLUMNS = (*Entry._fields, "key", *Summary._fields)


@dataclass(frozen=True, eq=False)
class Catalog:
    folder: Path  # of the data
    cache_folder: Path
    table: np.ndarray  # a record per file, with the fields of `IndexedFile` and text as bytes

    def file(self, number: int) -> IndexedFile:
        values: list[Any] = [
            os.fsdecode(value) if isinstance(value, bytes) else value
            for value in self.table[number].item()
        ]
        key = _COLUMNS.index("key")
        return IndexedFile(Entry(*values[:key]), values[key], Summary(*values[key + 1 :]))

    def path(self, number: int) -> str:
        return f"{self.folder}/{os.fsdecode(self.table['name'][number])}"


def open_catalog(
    found: Survey, reading: Reading, tokenizer: Tokenizer | None, cache: Cache
) -> Catalog:
    """Indexes and converts whatever the cache lacks."""
    text_key = tokenizer and files.digest_of(tokenizer.definition)
    folder = cache.folder(os.path.realpath(found.folder), asdict(reading), text_key)

    def memo() -> Memo:
        try:
            purged = folder.stat().st_ctime_ns  # Changes when an index is removed.
        except OSError:
            purged = None
        return cache.memo(found.stamp and f"{found.stamp} {purged}", found.identity, folder.name)

    if (stored := memo().read()) is not None:
        return Catalog(found.folder, folder, np.load(io.BytesIO(stored)))
    table = _table(indexed_files(found.listing(), folder, reading, tokenizer, cache))
    np.save(written := io.BytesIO(), table)
    memo().write(written.getvalue())
    return Catalog(found.folder, folder, table)


def _table(indexed: list[IndexedFile]) -> np.ndarray:
    columns = zip(*((*file.entry, file.key, *file.summary) for file in indexed), strict=True)
    arrays = [
        np.array([os.fsencode(v) for v in column] if isinstance(column[0], str) else column)
        for column in columns
    ]
    fields = [(name, array.dtype) for name, array in zip(_COLUMNS, arrays, strict=True)]
    return np.asarray(np.rec.fromarrays(arrays, fields))
