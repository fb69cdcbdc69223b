"""The metadata of an object that the scheduler or the API server sends to this service."""

import msgspec


class Metadata(msgspec.Struct, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    labels: dict[str, str] | None = None  # Go writes null for an empty map
    annotations: dict[str, str] | None = None


class Object(msgspec.Struct, frozen=True):
    metadata: Metadata = Metadata()
