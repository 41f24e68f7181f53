"""What the order needs from a dataset: row k, for any k."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Protocol

import numpy as np


@dataclass(frozen=True)
class Row:
    tokens: np.ndarray
    labels: np.ndarray  # labels[i] is the target at position i
    document_starts: list[int]
    files: list[str]


@dataclass(frozen=True, eq=False)
class Checksums:
    """A source's files in order, as arrays of bytes: there can be 100,000 on every rank."""

    names: np.ndarray
    digests: np.ndarray

    @staticmethod
    def of(pairs: Sequence[Sequence[str]]) -> "Checksums":
        names, digests = ([os.fsencode(pair[side]) for pair in pairs] for side in (0, 1))
        return Checksums(np.array(names, bytes), np.array(digests, bytes))

    def pairs(self) -> list[tuple[str, str]]:
        names, digests = (map(os.fsdecode, side.tolist()) for side in (self.names, self.digests))
        return list(zip(names, digests, strict=True))

    def name(self, number: int) -> str:
        return os.fsdecode(self.names[number])

    @property
    def contents(self) -> bytes:
        """The same for the same files under other names."""
        return self.digests.tobytes()


@dataclass(frozen=True)
class Contents:
    """What a source holds."""

    path: str
    files: Checksums
    documents: int
    tokens: int
    largest_token: int
    file_of_largest: str


class Source(Protocol):
    @property
    def contents(self) -> Contents: ...

    @property
    def rows_per_epoch(self) -> Fraction: ...

    def row(self, index: int) -> Row:
        """Row `index` of the endless, shuffled sequence of epochs."""

    def counts(self, index: int) -> tuple[int, int]:
        """That row's tokens and targets, without reading it."""

    def row_in_order(self, index: int) -> Row:
        """For validation: the first ceil(rows_per_epoch) of these hold each target once."""


@dataclass(frozen=True)
class Counting:
    """Synthetic tokens that count up through the vocabulary."""

    vocab: int
    length: int

    @property
    def contents(self) -> Contents:
        return Contents("synthetic", Checksums.of([]), 1, self.vocab, self.vocab - 1, "synthetic")

    @property
    def rows_per_epoch(self) -> Fraction:
        return Fraction(self.vocab, self.length)

    def row(self, index: int) -> Row:
        span = (np.arange(self.length + 1) + index * self.length % self.vocab) % self.vocab
        return Row(span[:-1], span[1:], [0], [])

    def counts(self, index: int) -> tuple[int, int]:
        return self.length, self.length

    row_in_order = row
