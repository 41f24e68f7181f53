"""The cache of indexes and converted data, which lies apart from the data."""

import functools
import json
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from fms_fsdp.data import index
from fms_fsdp.data.formats.detect import IN_PLACE, detect
from fms_fsdp.data.formats.documents import Reading
from fms_fsdp.data.listing import Entry, Listing
from fms_fsdp.data.memo import Memo
from fms_fsdp.data.tokenizer import Tokenizer
from fms_fsdp.errors import UserError, describe_os_error
from fms_fsdp.runtime import console, files, host

FORMAT_VERSION = 1
# More than this would keep a job's devices idle for minutes.
_MOST_TO_CONVERT = 2**30
_MOST_TO_INDEX = 2**38
_BYTES_WORTH_PROCESSES, _FILES_WORTH_PROCESSES = 2**28, 2000


class IndexedFile(NamedTuple):
    entry: Entry
    key: str
    summary: index.Summary


@dataclass(frozen=True)
class Cache:
    root: Path
    # A training job is in a hurry: it refuses long work that a command can do beforehand.
    in_a_hurry: bool

    def folder(self, *identity: object) -> Path:
        return self.root.absolute() / f"v{FORMAT_VERSION}" / files.digest_of(*identity)

    def memo(self, stamp: str | None, *identity: object) -> Memo:
        return Memo(self.folder("memos") / files.digest_of(*identity), stamp)

    @property
    def own_folders(self) -> tuple[str, ...]:
        """They are no data, even where --cache_dir lies among it."""
        names = (f"v{FORMAT_VERSION}", files.COMPILED_CACHE)
        return tuple(os.path.realpath(self.root / name) for name in names)

    @contextmanager
    def building(self, folder: Path) -> Iterator[None]:
        """Lets one job at a time build. Without locks each does, which is safe but slower."""
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / ".lock").open("a") as lock:
                files.lock(lock, wait=True)
                yield
        except OSError as error:
            raise UserError(
                f"Cannot write the data cache: {describe_os_error(error)}. Give a --cache_dir "
                "with room, which every node sees."
            ) from None

    def check_conversion(self, size: int, advice: str) -> None:
        if self.in_a_hurry and size > _MOST_TO_CONVERT:
            raise UserError(
                f"{console.size(size)} of data must be converted, which would keep the job idle. "
                f"First run {advice}."
            )


def indexed_files(
    listing: Listing, folder: Path, reading: Reading, tokenizer: Tokenizer | None, cache: Cache
) -> list[IndexedFile]:
    """Each file's index in the cache's `folder`. Only new and changed files are read."""
    known = _read_manifest(folder)
    if any(entry not in known for entry in listing.entries):
        with cache.building(folder):
            known = _read_manifest(folder)
            missing = [entry for entry in listing.entries if entry not in known]
            known |= _build(replace(listing, entries=missing), folder, reading, tokenizer, cache)
            newest = {entry.name: indexed for entry, indexed in known.items()}
            manifest = {"format_version": FORMAT_VERSION, "files": list(newest.values())}
            files.write_text(folder / "manifest.json", json.dumps(manifest))
    return [known[entry] for entry in listing.entries]


def _read_manifest(folder: Path) -> dict[Entry, IndexedFile]:
    """Leaves out what is damaged or was purged, so that it is built again."""
    try:
        rows = json.loads((folder / "manifest.json").read_bytes())["files"]
        found = [IndexedFile(Entry(*e), key, index.Summary(*s)) for e, key, s in rows]
        present = set(os.listdir(folder))
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    return {
        file.entry: file
        for file in found
        if f"{file.key}.idx" in present
        and (not file.summary.converted or f"{file.key}.arrow" in present)
    }


def _build(
    listing: Listing, folder: Path, reading: Reading, tokenizer: Tokenizer | None, cache: Cache
) -> dict[Entry, IndexedFile]:
    done: dict[Entry, IndexedFile] = {}
    in_place: list[Entry] = []
    sequential: list[Entry] = []
    for entry in listing.entries:
        target = _target(folder, entry)
        summary = index.read_summary(target)  # Left by a job that was killed part-way.
        if summary and (not summary.converted or index.converted_path(target).exists()):
            done[entry] = IndexedFile(entry, target.stem, summary)
        else:
            kind = detect(listing.path(entry), reading.column)
            (in_place if kind in IN_PLACE else sequential).append(entry)
    cache.check_conversion(
        sum(entry.size for entry in sequential),
        "`fms-fsdp prepare` on text, or `fms-fsdp data` with these flags",
    )
    size = sum(entry.size for entry in in_place)
    if cache.in_a_hurry and size > _MOST_TO_INDEX:
        raise UserError(
            f"{console.size(size)} of data has no index yet, and building it would keep the job "
            "idle. First run `fms-fsdp data` with these flags."
        )
    # The tokenizer uses all cores by itself.
    is_much = size > _BYTES_WORTH_PROCESSES or len(in_place) > _FILES_WORTH_PROCESSES
    workers = min(host.cores(), len(in_place), 32) if is_much else 1
    for entries, doing, processes in (
        (in_place, "Indexing", workers),
        (sequential, "Converting", 1),
    ):
        if not entries:
            continue
        build = functools.partial(
            index.build, reading=reading, tokenizer=None if entries is in_place else tokenizer
        )
        targets = [_target(folder, entry) for entry in entries]
        with console.phase(f"{doing} {len(entries):,} file(s) in {listing.given}"):
            summaries = _map(build, [listing.path(entry) for entry in entries], targets, processes)
        for entry, target, summary in zip(entries, targets, summaries, strict=True):
            done[entry] = IndexedFile(entry, target.stem, summary)
    return done


def _target(folder: Path, entry: Entry) -> Path:
    return folder / f"{files.digest_of(entry)}.idx"


def _map(
    build: "functools.partial[index.Summary]", paths: list[Path], targets: list[Path], workers: int
) -> list[index.Summary]:
    if workers == 1:
        return list(map(build, paths, targets))
    # A fork would inherit the locks of this process's other threads.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
    try:
        return list(pool.map(build, paths, targets, chunksize=len(paths) // (64 * workers) + 1))
    finally:
        pool.shutdown(cancel_futures=True)
