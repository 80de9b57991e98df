"""Splitting rows into chunks of bounded size."""

from collections.abc import Iterator

import torch


def get_chunk_row_count(max_element_count: int, row_size: int) -> int:
    """Return how many rows of `row_size` elements fit in `max_element_count`, and at least 1.

    The count is rounded to a multiple of the thread count, so that each thread processes the same
    rows, which stay in its cache, in every operation.
    """
    row_count, thread_count = max(1, max_element_count // row_size), torch.get_num_threads()
    if row_count < thread_count:
        return row_count
    return round(row_count / thread_count) * thread_count


def iterate_row_slices(row_count: int, chunk_row_count: int) -> Iterator[slice]:
    """Yield consecutive slices of at most `chunk_row_count` rows that cover `row_count` rows."""
    return (slice(start, start + chunk_row_count) for start in range(0, row_count, chunk_row_count))
