"""The join's committed state, whole or a few rows of it, read from the changelog."""

from collections.abc import Callable, Sequence
from math import inf
from typing import cast

import numpy as np

from stream_calib.broker.cluster import Cluster, TopicPartition
from stream_calib.broker.log_reader import BULK_FETCHES, read_partitions, settled_ends
from stream_calib.columns import MAX_TEXT_BYTES, Ints, Texts
from stream_calib.engine.plan import Catalog
from stream_calib.engine.state import NamedRows, PartitionMetadata, State
from stream_calib.engine.store.hashing import hash_texts
from stream_calib.engine.store.scores import partition_of
from stream_calib.engine.store.table import Rows
from stream_calib.topics.changelog import ChangelogLoader, ChangelogTruncated

_TRIES = 3


def read_state(
    cluster: Cluster, tp: TopicPartition, catalog: Catalog, deadline: float = inf
) -> State:
    return read_changelog(cluster, tp, lambda: State(catalog), deadline).state


def read_changelog(
    cluster: Cluster,
    tp: TopicPartition,
    new_state: Callable[[], State],
    deadline: float = inf,
    tries: int = _TRIES,
    end: int | None = None,
) -> ChangelogLoader:
    """An `end` is one of `settled_ends`. If a purge passes it, a later one takes its place."""
    loader = ChangelogLoader(tp, new_state)
    ends = cluster.ends([tp]) if end is None else {tp: end}
    for messages in read_partitions(
        cluster, [tp], ends=ends, max_records=64, deadline=deadline, fetches=BULK_FETCHES
    ):
        loader.feed(messages)
    try:
        # A purge that has passed the end leaves no gap among the entries that were read.
        if cluster.starts([tp])[tp] >= ends[tp] > 0:
            raise ChangelogTruncated(tp)
        loader.finish()
    except ChangelogTruncated:
        if tries == 1:
            raise
        del loader  # A worker may have purged meanwhile.
        end = None if end is None else settled_ends(cluster, [tp])[tp]
        return read_changelog(cluster, tp, new_state, deadline, tries - 1, end)
    return loader


Choice = Callable[[NamedRows], Ints]
"""Gives the places of the rows to keep. It must decide by a row's key alone."""


class Excerpt(State):
    """Stands in for the state while a changelog is read, and only collects what is chosen."""

    def __init__(self, choose: Choice) -> None:
        super().__init__(Catalog())
        self._choose = choose
        self._parts: list[NamedRows] = []

    def stage(self, name: str, parts: Sequence[Rows], expected: int = 0) -> None:
        named = (self.named(name, rows) for rows in parts)
        self._parts += [_taken(part, at) for part in named if len(at := self._choose(part))]

    def load_metadata(self, metadata: PartitionMetadata) -> None:
        self.metadata = metadata

    def as_state(self, catalog: Catalog) -> State:
        state = State(catalog)
        state.load_metadata(self.metadata)
        state.load(self._parts)
        return state


def read_excerpt(cluster: Cluster, tp: TopicPartition, choose: Choice, deadline: float) -> Excerpt:
    return cast(Excerpt, read_changelog(cluster, tp, lambda: Excerpt(choose), deadline).state)


def read_customer(
    cluster: Cluster, partitions: list[TopicPartition], key: Texts, deadline: float = inf
) -> Excerpt:
    def own_rows(part: NamedRows) -> Ints:
        found = np.flatnonzero(part.customers == key[0])
        return np.flatnonzero(part.customer == found[0]) if len(found) else found

    (number,) = partition_of(hash_texts(key), len(partitions))
    return read_excerpt(cluster, partitions[number], own_rows, deadline)


def customer_key(customer_id: str) -> Texts:
    """An id that is too long to be held stays too long."""
    return np.array([customer_id.encode(errors="replace")[: MAX_TEXT_BYTES + 1]])


def _taken(part: NamedRows, at: Ints) -> NamedRows:
    customers, customer = np.unique(part.customer[at], return_inverse=True)
    items, item = np.unique(part.item[at], return_inverse=True)
    values = {name: column[at] for name, column in part.values.items()}
    return NamedRows(
        part.table, part.customers[customers], customer, part.items[items], item, values
    )
