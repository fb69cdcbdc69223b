"""The order in which resources that are no longer declared are removed. No I/O.

A dropped resource is removed before the first step, so that a new service finds its port free and
a restarted one no stale file. A moved file is removed after its new copy exists, unless it blocks
that copy. A directory is removed after its contents.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from capward_host.declaration import DIRECTORY, FILE, SERVICE, PathResource, Service
from capward_host.store import Entry, State


class RemovalSchedule(NamedTuple):
    first: list[Entry]
    moved: dict[str, list[Entry]]  # by id; a file goes right after that resource's step
    last: list[Entry]  # directories


def parents(place: str) -> Iterator[str]:
    while place := place.rpartition("/")[0]:
        yield place


def in_order(state: State) -> list[Entry]:
    rank = {place: number for number, place in enumerate(state.order)}
    return sorted(state.entries.values(), key=lambda entry: rank.get(entry.place, -1))


def _backwards(entries: list[Entry]) -> list[Entry]:
    """In reverse, but never a directory before its contents."""
    rank: dict[str, int] = {}
    for number, entry in enumerate(entries):
        for place in (entry.place, *parents(entry.place)):
            rank.setdefault(place, number)
    return sorted(entries, key=lambda entry: (rank[entry.place], len(entry.place)), reverse=True)


def schedule(state: State, wanted: Mapping[str, PathResource | Service]) -> RemovalSchedule:
    types = {place: resource.type for place, resource in wanted.items()}
    stale = [entry for entry in in_order(state) if types.get(entry.place) != entry.type]
    if not stale:
        return RemovalSchedule([], {}, [])
    declared = {(resource.id, resource.type) for resource in wanted.values()}

    def in_the_way(entry: Entry) -> bool:
        return entry.place in types or FILE in map(types.get, parents(entry.place))

    moving = {
        entry.place
        for entry in stale
        if entry.type != SERVICE and (entry.id, entry.type) in declared and not in_the_way(entry)
    }
    needed = {parent for place in (*wanted, *moving) for parent in parents(place)}
    removals = RemovalSchedule([], {}, [])
    for entry in _backwards(stale):
        if entry.place in moving:
            removals.moved.setdefault(entry.id, []).append(entry)
        waits = entry.place in moving or (entry.place in needed and not in_the_way(entry))
        if entry.type == DIRECTORY and waits:
            removals.last.append(entry)
        elif entry.place not in moving:
            removals.first.append(entry)
    return removals
