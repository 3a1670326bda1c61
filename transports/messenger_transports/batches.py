"""Splitting a send into calls that a broker will take."""

from collections.abc import Callable, Iterable, Iterator


def batches[T](
    items: Iterable[T], size_of: Callable[[T], int], *, most_items: int, most_bytes: int
) -> Iterator[list[T]]:
    """In order, and within both limits. An item that is too large by itself goes alone."""
    batch: list[T] = []
    size = 0
    for item in items:
        needed = size_of(item)
        if batch and (len(batch) == most_items or size + needed > most_bytes):
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += needed
    if batch:
        yield batch
