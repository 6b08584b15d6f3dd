"""Exact nearest-neighbor search on the first k coordinates, for many k in one pass over the rows.

A score is larger for a nearer row. It omits every term that depends only on the query.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise
from operator import methodcaller
from typing import Literal, NamedTuple

import numpy as np

from longaxis._backends.config import get_config
from longaxis._backends.threads import (
    get_thread_count,
    limit_blas_threads,
    map_in_order,
    split_evenly,
)
from longaxis.exceptions import Option, check_memory

type Metric = Literal["cosine", "dot", "l2"]

# A tile of float32 scores takes 2 MB, so the elementwise passes over it stay in the cache.
TILE_QUERY_COUNT, TILE_ROW_COUNT = 256, 2048
MAX_PAIR_CELLS = 2**17
# The slack of the pruning bounds, in units of eps.
ROUNDING_FACTOR = 256


class Neighbors(NamedTuple):
    """Arrays of shape (n_queries, n_neighbors), nearest first."""

    keys: np.ndarray
    """See `compute_row_keys`."""
    scores: np.ndarray


class RowBlock(NamedTuple):
    """Consecutive rows in the coordinates of the search."""

    start: int
    keys: np.ndarray
    values: np.ndarray
    squared_norms: np.ndarray
    """Shape (len(ks), n_rows): of the first k coordinates."""


def compute_row_keys(rows: np.ndarray) -> np.ndarray:
    """Identify rows by content, as a random projection, so that duplicates are interchangeable.

    The rounding of a BLAS product depends on a row's position, so ties among duplicates are broken
    differently at each k. The rounding of `einsum` does not.
    """
    weights = np.random.default_rng(0).standard_normal(rows.shape[1])
    return np.einsum("ij,j->i", rows.astype(np.float64, order="C", copy=False), weights)


class NeighborBuffer:
    """The best rows in each of many lists. Additions are merged in batches, to amortize sorting."""

    def __init__(self, list_count: int, capacity: int, dtype: np.dtype) -> None:
        self.scores = np.full((list_count, capacity), -np.inf, dtype)
        self.keys = np.full((list_count, capacity), np.nan)
        self.thresholds = self.scores[:, -1].copy()
        self._pending: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._pending_count = 0

    def add_candidates(self, lists: np.ndarray, scores: np.ndarray, keys: np.ndarray) -> None:
        self._pending.append((lists, scores, keys))
        self._pending_count += len(lists)
        if self._pending_count >= self.scores.size:
            self.merge_pending()

    def merge_pending(self) -> None:
        list_count, capacity = self.scores.shape
        kept = np.arange(list_count).repeat(capacity), self.scores.ravel(), self.keys.ravel()
        lists, scores, keys = map(np.concatenate, zip(kept, *self._pending, strict=True))
        # NumPy uses radix sort for keys of up to 16 bits.
        order = np.lexsort((-scores, lists.astype(np.min_scalar_type(list_count))))
        counts = np.bincount(lists)
        best = order[(counts.cumsum() - counts)[:, None] + np.arange(capacity)]
        self.scores, self.keys = scores[best], keys[best]
        self.thresholds = self.scores[:, -1].copy()
        self._pending, self._pending_count = [], 0


class CorpusSearch(NamedTuple):
    """Queries, and a corpus that can be read repeatedly."""

    read_batches: Callable[[], Iterable[np.ndarray]]
    project_rows: Callable[[np.ndarray, int], np.ndarray]
    """Maps rows to their first k coordinates."""
    queries: np.ndarray
    excluded_rows: np.ndarray
    """Shape (n_queries,): the index of the query itself in the corpus, or -1."""
    metric: Metric
    n_neighbors: int

    def search_grid(self, ks: Sequence[int]) -> dict[int, Neighbors]:
        """Search at a few increasing `ks`, for the multiplications of one search at the last."""
        return self._run_pass(ks, ks, lambda selection: GridSearcher(self, selection, ks))

    def search_interval(self, low: int, high: int, at_high: Neighbors) -> dict[int, Neighbors]:
        """Search at every k with 0 < low < k < high, given the result for `high`."""
        return self._run_pass(
            [low, high],
            range(low + 1, high),
            lambda selection: IntervalSearcher(self, selection, low, high, at_high),
        )

    def _run_pass(
        self,
        norm_ks: Sequence[int],
        result_ks: Sequence[int],
        create_searcher: Callable[[slice], Searcher],
    ) -> dict[int, Neighbors]:
        """Give each thread its own queries, so that the threads share no mutable state."""
        query_count = len(self.queries)
        check_memory(
            64 * len(result_ks) * query_count * self.n_neighbors,
            f"Searching for the neighbors of {query_count:,} queries",
            t"Lower {Option('n_neighbors')}, or pass fewer {Option('queries')}.",
        )
        thread_count = get_config().thread_count or get_thread_count()
        count = -(-query_count // (TILE_QUERY_COUNT * thread_count)) * thread_count
        bounds = split_evenly(query_count, count)
        start = 0
        with limit_blas_threads():
            searchers = [create_searcher(slice(*pair)) for pair in pairwise(bounds)]
            for batch in self.read_batches():
                create_block = partial(self._create_block, batch, start, norm_ks)
                offsets = range(0, len(batch), TILE_ROW_COUNT)
                blocks = list(map_in_order(create_block, offsets, thread_count))
                list(map_in_order(methodcaller("scan_blocks", blocks), searchers, thread_count))
                start += len(batch)
            parts = list(map_in_order(Searcher.collect_neighbors, searchers, thread_count))
        keys, scores = (np.concatenate(arrays, axis=1) for arrays in zip(*parts, strict=True))
        return {k: Neighbors(keys[i], scores[i]) for i, k in enumerate(result_ks)}

    def _create_block(
        self, batch: np.ndarray, start: int, ks: Sequence[int], offset: int
    ) -> RowBlock:
        rows = batch[offset : offset + TILE_ROW_COUNT]
        values = self.project_rows(rows, ks[-1])
        squares = [np.vecdot(values[:, a:b], values[:, a:b]) for a, b in pairwise([0, *ks])]
        return RowBlock(start + offset, compute_row_keys(rows), values, np.cumsum(squares, axis=0))


class Searcher(ABC):
    """The search of a slice of the queries. List i * n_queries + j is query j at the i-th k."""

    def __init__(
        self, search: CorpusSearch, selection: slice, column_count: int, k_count: int
    ) -> None:
        self.metric, self.excluded_rows = search.metric, search.excluded_rows[selection]
        self.queries = search.project_rows(search.queries[selection], column_count)
        self.shape = k_count, len(self.queries), search.n_neighbors
        self.buffer = NeighborBuffer(
            k_count * len(self.queries), search.n_neighbors, self.queries.dtype
        )

    @abstractmethod
    def scan_block(self, block: RowBlock) -> None:
        """Add every row of `block` that may be a nearest neighbor to the buffer."""

    def scan_blocks(self, blocks: Iterable[RowBlock]) -> None:
        for block in blocks:
            self.scan_block(block)

    def collect_neighbors(self) -> tuple[np.ndarray, np.ndarray]:
        self.buffer.merge_pending()
        return self.buffer.keys.reshape(self.shape), self.buffer.scores.reshape(self.shape)

    def get_thresholds(self) -> np.ndarray:
        """Return the score that a row must exceed, of shape (k_count, n_queries)."""
        return self.buffer.thresholds.reshape(self.shape[:2])

    def find_excluded_pairs(self, block: RowBlock) -> tuple[np.ndarray, np.ndarray]:
        """Return the queries that are rows of `block`, and their indices in it."""
        rows = self.excluded_rows - block.start
        queries = np.flatnonzero((rows >= 0) & (rows < len(block.values)))
        return queries, rows[queries]

    def compute_scores(
        self, products: np.ndarray, squared_norms: np.ndarray, out: np.ndarray | None = None
    ) -> np.ndarray:
        """Convert inner products to scores, given the squared norms of the corpus rows."""
        if self.metric == "cosine":
            norms = np.sqrt(np.where(squared_norms > 0, squared_norms, 1))
            return np.multiply(products, 1 / norms, out=out)
        return (
            np.subtract(products, squared_norms / 2, out=out) if self.metric == "l2" else products
        )


class GridSearcher(Searcher):
    """Extends the inner products of all pairs from one k to the next."""

    def __init__(self, search: CorpusSearch, selection: slice, ks: Sequence[int]) -> None:
        super().__init__(search, selection, ks[-1], len(ks))
        self.ks = ks

    def scan_block(self, block: RowBlock) -> None:
        (_, query_count, capacity), row_count = self.shape, len(block.values)
        products, scratch = np.empty((2, query_count, row_count), self.queries.dtype)
        for i, (a, b) in enumerate(pairwise([0, *self.ks])):
            np.matmul(self.queries[:, a:b], block.values[:, a:b].T, out=scratch if i else products)
            if i:
                products += scratch
            else:
                products[self.find_excluded_pairs(block)] = -np.inf
            scores = self.compute_scores(products, block.squared_norms[i], scratch)
            is_candidate = scores > self.get_thresholds()[i, :, None]
            # Thresholds are loose in the first block, and throughout a sorted corpus.
            if np.count_nonzero(is_candidate) > 2 * capacity * query_count:
                is_candidate &= scores >= np.partition(scores, -capacity)[:, -capacity, None]
            queries, rows = np.divmod(np.flatnonzero(is_candidate), row_count)
            self.buffer.add_candidates(
                i * query_count + queries, scores[queries, rows], block.keys[rows]
            )


class IntervalSearcher(Searcher):
    """Scores all pairs at k = low, and at each further k only those that no bound rules out."""

    def __init__(
        self, search: CorpusSearch, selection: slice, low: int, high: int, at_high: Neighbors
    ) -> None:
        super().__init__(search, selection, high, high - low - 1)
        self.low, self.high = low, high
        self.high_thresholds = at_high.scores[selection, -1]
        self.squared_norms = np.vecdot(self.queries, self.queries)
        self.tail_squares = np.vecdot(self.queries[:, low:], self.queries[:, low:])

    def find_candidates(self, block: RowBlock, products: np.ndarray) -> np.ndarray:
        """Return a mask of shape (n_rows, n_queries) that includes the neighbors at every k."""
        slack = ROUNDING_FACTOR * np.finfo(products.dtype).eps
        scores = self.compute_scores(products, block.squared_norms[0, :, None])
        thresholds = self.high_thresholds
        if self.metric == "dot":
            # By Cauchy-Schwarz, the remaining coordinates add at most the product of their norms.
            low_squares, high_squares = block.squared_norms
            row_norms = np.sqrt(high_squares - low_squares + slack * high_squares)
            bounds = np.outer(row_norms, np.sqrt(self.tail_squares + slack * self.squared_norms))
            bounds += scores
            return bounds >= self.get_thresholds().min(axis=0)
        # The distance from a query to a row never decreases with k. So a neighbor at any k lies,
        # at k = low, within the distance of the last neighbor at k = high.
        margins = self.tail_squares + slack * (self.squared_norms + np.abs(thresholds))
        if self.metric == "l2":
            return scores >= thresholds - margins / 2
        # The same holds for the distance to the ray through a row: √(‖query‖² - max(score, 0)²).
        squares = np.maximum(thresholds, 0) ** 2 - margins
        return scores >= np.where(squares > 0, np.sqrt(np.abs(squares)), -np.inf)

    def scan_block(self, block: RowBlock) -> None:
        (k_count, query_count, _), columns = self.shape, slice(self.low, self.high - 1)
        # In row-major order, each chunk of pairs raises the thresholds of all queries.
        products = block.values[:, : self.low] @ self.queries[:, : self.low].T
        is_candidate = self.find_candidates(block, products)
        is_candidate.T[self.find_excluded_pairs(block)] = False
        pairs, step = np.flatnonzero(is_candidate), MAX_PAIR_CELLS // k_count
        for start in range(0, len(pairs), step):
            rows, queries = np.divmod(pairs[start : start + step], query_count)
            tails = block.values[rows, columns]
            scores = self.compute_scores(
                products[rows, queries, None] + (tails * self.queries[queries, columns]).cumsum(1),
                block.squared_norms[0, rows, None] + (tails * tails).cumsum(1),
            )
            pair, i = np.nonzero(scores > self.get_thresholds().T[queries])
            self.buffer.add_candidates(
                i * query_count + queries[pair], scores[pair, i], block.keys[rows[pair]]
            )
