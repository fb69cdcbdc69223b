"""The two publishers: lines on a stream, and any sink that gives receipts."""

import json
from typing import Final, TextIO

from capward_reaper.core.events import Event, PublicationError, check_size, digest
from capward_reaper.core.ports import DurableSink
from capward_reaper.core.records import Durability


class JsonLinesPublisher:
    """One flushed line for each event. That fixes their order, and promises no storage."""

    durability: Final = Durability.PROCESS_ORDERED

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._partial_line = False

    def publish(self, event: Event) -> None:
        check_size(event)
        # ASCII, so that no locale rejects a line and no terminal acts on one.
        line = json.dumps(event, sort_keys=True, separators=(",", ":"))
        try:
            self._stream.write(f"\n{line}\n" if self._partial_line else f"{line}\n")
            self._stream.flush()
        except (OSError, ValueError) as error:
            self._partial_line = True  # part of the line may be out
            cause = getattr(error, "strerror", None) or "it is not open for writing"
            raise PublicationError(f"the event stream cannot be written ({cause})") from None
        self._partial_line = False


class AcknowledgedPublisher:
    """Returns only when the sink's receipt is for exactly the event that was sent."""

    durability: Final = Durability.DURABLE_ACKNOWLEDGED

    def __init__(self, sink: DurableSink) -> None:
        self._sink = sink

    def publish(self, event: Event) -> None:
        check_size(event)
        required = {name: event[name] for name in ("operation_id", "sequence")}
        required["digest"] = digest(event)
        if_given = {"run_id": event["run_id"], "durability": self.durability.value}
        receipt = self._sink.store(event)
        if not hasattr(receipt, "get"):
            raise PublicationError("the sink gave no receipt")
        for name, expected in (required | if_given).items():
            found = receipt.get(name, if_given.get(name))
            if found != expected or isinstance(found, bool | float):  # True == 1 == 1.0
                raise PublicationError(f"the receipt's {name} does not match the event")
