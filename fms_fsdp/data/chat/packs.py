"""A fine-tuning source: whole examples, packed into rows."""

import bisect
import functools
import itertools
import json
import os
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

import numpy as np

from fms_fsdp.data.cache import Cache
from fms_fsdp.data.chat.shapes import ASSISTANT, Conversation, Tokenized, UnknownRole, examples
from fms_fsdp.data.chat.template import ChatTemplate
from fms_fsdp.data.listing import Listing
from fms_fsdp.data.shuffle import permute
from fms_fsdp.data.source import Checksums, Contents, Row
from fms_fsdp.data.tokenizer import Tokenizer
from fms_fsdp.errors import UserError, describe_os_error
from fms_fsdp.model.targets import IGNORE
from fms_fsdp.runtime import console, files

# In the cache, a token's top bit says that it is a target.
_TARGET = 1 << 31
_EXAMPLES_AT_A_TIME = 1024
_PLACES_SHOWN = 3


@dataclass(frozen=True)
class Packs:
    contents: Contents
    folder: Path
    length: int
    seed: int
    rows: int
    left_out: list[str]  # one line per reason

    @property
    def rows_per_epoch(self) -> Fraction:
        return Fraction(self.rows)

    def row(self, index: int) -> Row:
        return self.row_in_order(self._pack_of(index))

    def counts(self, index: int) -> tuple[int, int]:
        _, lengths, targets, _ = self._members(self._pack_of(index)).T
        return int(lengths.sum()), int(targets.sum())

    def row_in_order(self, index: int) -> Row:
        return files.retrying(lambda: self._read(index), self.folder)

    def _read(self, index: int) -> Row:
        tokens, labels = np.zeros(self.length, np.int64), np.full(self.length, IGNORE)
        starts, names = [0], []
        with _cache_errors(), (self.folder / "tokens.bin").open("rb") as file:
            for offset, length, _, number in self._members(index).tolist():
                marked = np.frombuffer(os.pread(file.fileno(), 4 * length, 4 * offset), "<u4")
                ids, at = (marked & (_TARGET - 1)).astype(np.int64), starts[-1]
                tokens[at : at + length] = ids
                labels[at : at + length - 1] = np.where(marked[1:] >= _TARGET, ids[1:], IGNORE)
                starts.append(at + length)  # The padding at the end is a document of its own.
                names.append(self.contents.files.name(number))
        starts = [start for start in starts if start < self.length]
        return Row(tokens, labels, starts, list(dict.fromkeys(names)))

    def _pack_of(self, index: int) -> int:
        epoch, place = divmod(index, self.rows)
        return permute(place, self.rows, self.seed, epoch)

    def _members(self, pack: int) -> np.ndarray:
        """Per example: its offset, length, targets and file."""
        members, edges = _tables(self.folder)
        return members[edges[pack] : edges[pack + 1]]


def open_packs(
    listing: Listing, tokenizer: Tokenizer, column: str | None, length: int, seed: int, cache: Cache
) -> Packs:
    reading = tokenizer.definition, tokenizer.chat_template, tokenizer.special_tokens, column
    folder = cache.folder(os.path.realpath(listing.folder), listing.entries, reading, length, seed)
    needed = [folder / name for name in ("tokens.bin", "packs.npz", "summary.json")]
    if not all(path.exists() for path in needed):
        size = sum(entry.size for entry in listing.entries)
        cache.check_conversion(size, "`fms-fsdp data` with these flags")
        with cache.building(folder), console.phase(f"Packing the examples in {listing.given}"):
            if not all(path.exists() for path in needed):
                files.write_json(
                    needed[-1], _build(listing, tokenizer, column, length, seed, folder)
                )
    summary = json.loads(needed[-1].read_text())
    contents = summary.pop("contents")
    contents["files"] = Checksums.of(contents["files"])
    return Packs(Contents(**contents), folder, length, seed, **summary)


def pack(lengths: list[int], capacity: int, seed: int) -> list[list[int]]:
    """Best fit, in shuffled order so that a row's examples are unrelated."""
    packs: list[list[int]] = []
    with_room: dict[int, list[int]] = {}
    rooms: list[int] = []  # the keys of `with_room`, sorted
    for place in range(len(lengths)):
        example = permute(place, len(lengths), seed)
        at = bisect.bisect_left(rooms, lengths[example])
        if at == len(rooms):
            room, chosen = capacity, len(packs)
            packs.append([])
        else:
            room, chosen = rooms[at], with_room[rooms[at]].pop()
            if not with_room[room]:
                del with_room[room], rooms[at]
        packs[chosen].append(example)
        room -= lengths[example]
        if room not in with_room:
            bisect.insort(rooms, room)
        with_room.setdefault(room, []).append(chosen)
    return packs


def _build(
    listing: Listing, tokenizer: Tokenizer, column: str | None, length: int, seed: int, folder: Path
) -> dict[str, Any]:
    paths = [listing.path(entry) for entry in listing.entries]
    with files.replacing(folder / "tokens.bin") as file:
        table, largest, left_out = _write_tokens(file, paths, tokenizer, column, length)
    if len(table) == 0:
        reasons = "".join(f" Left out {line}." for line in left_out)
        raise UserError(f"{listing.given} gives no example with a target.{reasons} Mend those.")
    packs = pack(table[:, 1].tolist(), length, seed)
    with files.replacing(folder / "packs.npz") as file:
        members = table[list(itertools.chain.from_iterable(packs))]
        np.savez(file, members=members, edges=np.cumsum([0, *map(len, packs)]))
    checksums = [(e.name, files.file_digest(listing.path(e))) for e in listing.entries]
    contents = Contents(
        path=str(listing.given),
        files=Checksums.of(checksums),
        documents=len(table),
        tokens=int(table[:, 1].sum()),
        largest_token=largest[0],
        file_of_largest=largest[1],
    )
    stored = vars(contents) | {"files": checksums}
    return {"contents": stored, "rows": len(packs), "left_out": left_out}


def _write_tokens(
    file: IO[bytes], paths: list[Path], tokenizer: Tokenizer, column: str | None, length: int
) -> tuple[np.ndarray, tuple[int, str], list[str]]:
    table, offset, largest = array("q"), 0, (0, "")
    left_out: dict[str, list[str]] = defaultdict(list)
    template = ChatTemplate(tokenizer) if tokenizer.chat_template else None
    for number, path in enumerate(paths):
        for where, example in _tokenized(path, template, column):
            if isinstance(example, UnknownRole):
                left_out["with an unknown role"].append(where)
            elif not (targets := sum(example.is_target[1:])):
                left_out["without an answer from the assistant"].append(where)
            elif len(example.ids) > length:
                left_out[f"longer than --seq_length={length}"].append(where)
            else:
                ids = np.array(example.ids, "<u4")
                file.write((ids | np.array(example.is_target, "<u4") << 31).tobytes())
                table.extend((offset, len(ids), targets, number))
                offset, largest = offset + len(ids), max(largest, (int(ids.max()), str(path)))
    reasons = [
        f"{len(places):,} example(s) {reason}: {'; '.join(places[:_PLACES_SHOWN])}"
        + "; and more" * (len(places) > _PLACES_SHOWN)
        for reason, places in left_out.items()
    ]
    return np.array(table, np.int64).reshape(-1, 4), largest, reasons


def _tokenized(
    path: Path, template: ChatTemplate | None, column: str | None
) -> Iterator[tuple[str, Tokenized | UnknownRole]]:
    found = examples(path, column)
    while batch := list(itertools.islice(found, _EXAMPLES_AT_A_TIME)):
        marked = {}
        for where, example in batch:
            if not isinstance(example, Conversation):
                yield where, example
            elif template is None:
                raise UserError(
                    f"{where} is a conversation, and the tokenizer has no chat template. Give "
                    "--chat_template: a Jinja file, or a format such as "
                    r"'<|user|>\n{input}\n<|assistant|>\n{output}'."
                )
            elif all(message["role"] != ASSISTANT for message in example.messages):
                yield where, Tokenized([], [])
            else:
                try:
                    marked[where] = template.mark(example)
                except UserError as error:
                    raise UserError(f"{where}: {error}") from None
        if template is not None:
            yield from zip(marked, template.encode(list(marked.values())), strict=True)


@functools.cache
def _tables(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    with _cache_errors(), np.load(folder / "packs.npz") as tables:
        return tables["members"], tables["edges"]


@contextmanager
def _cache_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot read {describe_os_error(error)}. Give a --cache_dir that every node sees."
        ) from None
