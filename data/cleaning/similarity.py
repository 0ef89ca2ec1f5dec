"""Finding texts that nearly equal others without comparing all pairs, by MinHash."""

import unicodedata
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray
from rapidfuzz import fuzz

NEAR = 90  # The percentage of two texts' characters that they must have in common, in order.
SHINGLE_BYTES = 8
SHINGLES_KEPT = 192  # Those with the smallest hashes, which are the same ones in texts that are alike.
BANDS, BAND_SIZE = 20, 3
TRIED_IN_A_BUCKET = 8
CANDIDATES = 4
CHUNK = 32_768

_MULTIPLIERS = np.random.RandomState(0).randint(2**63, size=(BANDS * BAND_SIZE + 1, 1), dtype=np.uint64) * 2 + 1


def folded(text: str) -> str:
    """The text without differences in letter case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def near(a: str, b: str) -> bool:
    return a == b or fuzz.ratio(folded(a), folded(b), score_cutoff=NEAR) > 0


def signatures(texts: Iterable[str]) -> NDArray:
    """The MinHash signatures, [texts, hashes]. Two texts share about as much of their hashes as of their shingles."""
    return np.fromiter(map(_signature, texts), np.dtype((np.uint16, BANDS * BAND_SIZE)))


def candidates(queries: NDArray[np.uint16], others: NDArray[np.uint16]) -> Iterator[list[int]]:
    """For each of `queries`, the few of `others` that are most like it. Within one table, only earlier ones."""
    best = np.full((CANDIDATES, len(queries)), -1, np.int32)
    agreement = np.zeros(best.shape, np.int8)
    for band in range(BANDS):
        order = np.argsort(keys := _band(others, band), kind="stable")
        keys, slot = keys[order], band % CANDIDATES
        for start in range(0, len(queries), CHUNK):
            wanted = _band(queries[start : start + CHUNK], band)
            first, end = np.searchsorted(keys, wanted), np.searchsorted(keys, wanted, "right")
            for offset in range(TRIED_IN_A_BUCKET):
                inside = np.flatnonzero(first + offset < end)
                rows, found = start + inside, order[first[inside] + offset]
                agreed = (queries[rows] == others[found]).sum(1)
                better = (agreed > agreement[slot, rows]) & ((queries is not others) | (found < rows))
                best[slot, rows[better]], agreement[slot, rows[better]] = found[better], agreed[better]
    return (sorted(set(found.tolist()) - {-1}) for found in best.T)


def _signature(text: str) -> NDArray[np.uint16]:
    data = folded(text).encode().ljust(SHINGLE_BYTES)
    shingles = np.ndarray(len(data) - SHINGLE_BYTES + 1, "<u8", data, strides=(1,)) * _MULTIPLIERS[0]
    if len(shingles) > SHINGLES_KEPT:
        shingles = np.partition(shingles, SHINGLES_KEPT)[:SHINGLES_KEPT]
    # The top bits of a minimum are mostly zeros.
    return (((shingles ^ (shingles >> 32)) * _MULTIPLIERS[1:]).min(1) >> 32).astype(np.uint16)


def _band(table: NDArray[np.uint16], band: int) -> NDArray[np.int64]:
    return table[:, band * BAND_SIZE : (band + 1) * BAND_SIZE] @ (2 ** (16 * np.arange(BAND_SIZE)))
