"""Select the queries while the corpus streams to the fit."""

from collections.abc import Iterable, Iterator

import numpy as np

# Recall varies by about 0.07 among queries near 0.95, so the standard error is about 0.002.
MAX_HELD_OUT_COUNT = 2000
MAX_HELD_OUT_FRACTION = 0.2
MAX_GIVEN_COUNT = 10_000


class QuerySet:
    """Queries, and where each occurs in the corpus.

    Attributes
    ----------
    values : ndarray of shape (n_queries, n_features)
    row_indices : ndarray of shape (n_queries,)
        The index of each query in the corpus, or -1.
    row_count : int
        The number of rows in the last complete pass.
    """

    def __init__(self, values: np.ndarray) -> None:
        self.values, self.row_indices, self.row_count = values, np.full(len(values), -1), 0

    def iter_training_batches(self, batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield all rows, and record the first one that equals each query."""
        unmatched: dict[bytes, list[int]] = {}
        for index, query in enumerate(self.values):
            unmatched.setdefault(query.tobytes(), []).append(index)
        start, column = 0, self.values.shape[1] // 2
        for batch in batches:
            with np.errstate(over="ignore"):
                rows = batch.astype(self.values.dtype, copy=False)
            for row in np.flatnonzero(np.isin(rows[:, column], self.values[:, column])):
                if matches := unmatched.pop(rows[row].tobytes(), None):
                    self.row_indices[matches] = start + row
            start += len(batch)
            yield batch
        self.row_count = start


class QuerySample(QuerySet):
    """A uniform sample of a stream of unknown length: the rows with the smallest random keys."""

    def __init__(self, max_count: int, max_fraction: float, allow_zero: bool) -> None:
        super().__init__(np.empty((0, 0)))
        self.max_count, self.max_fraction, self.allow_zero = max_count, max_fraction, allow_zero

    def iter_training_batches(self, batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield the rows that are not in the sample. Every pass draws the same sample."""
        generator, start = np.random.default_rng(0), 0
        keys, indices, values = np.empty(0), np.empty(0, int), self.values
        for batch in batches:
            batch_keys = generator.random(len(batch))
            is_held = batch_keys < (keys[-1] if len(keys) == self.max_count else 1)
            if not self.allow_zero:
                is_held[is_held] = batch[is_held].any(axis=1)
            keys = np.concatenate([keys, batch_keys[is_held]])
            indices = np.concatenate([indices, start + np.flatnonzero(is_held)])
            values = np.concatenate([values, batch[is_held]]) if start else batch[is_held]
            kept, evicted = np.split(keys.argsort(), [self.max_count])
            yield np.concatenate([batch[~is_held], values[evicted]])
            keys, indices, values = keys[kept], indices[kept], values[kept]
            start += len(batch)
        count = int(self.max_fraction * start)
        self.values, self.row_indices, self.row_count = values[:count], indices[:count], start
        yield values[count:]
