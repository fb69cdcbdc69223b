"""What the supervisor asks of the gateway. It uses http.client, which is quick to import."""

import http.client
import time
from collections.abc import Mapping
from contextlib import closing
from http import HTTPStatus
from typing import Any, Final

import msgspec

from capward.errors import UnavailableError
from capward.mesh.connect import tls
from capward.mesh.policy.records import Flags
from capward_cli.local.exposure import Exposure

REQUEST_SECONDS: Final = 3.0
REFUSAL_SECONDS: Final = 2.0  # a key that is refused for this long has been revoked


class _Replica(msgspec.Struct):
    waiting_for: list[str] = []


class _Status(msgspec.Struct):
    services: dict[str, list[_Replica]]
    flags: Flags


class Gateway:
    def __init__(self, port: int, api_key: str, exposure: Exposure) -> None:
        self._host = exposure.inside
        self._context = tls.client_context(exposure.ca) if exposure.secure else None
        self._port = port
        self._api_key = api_key
        self._refused_at: float | None = None
        self.flags: Flags | None = None  # as last seen or set

    @property
    def refuses_key(self) -> bool:
        since = self._refused_at
        return since is not None and time.monotonic() - since > REFUSAL_SECONDS

    def not_ready(self, counts: Mapping[str, int]) -> list[str]:
        """The services of which fewer replicas are ready than were started."""
        status, body = self._request("GET", "/status")
        refused = status == HTTPStatus.UNAUTHORIZED
        self._refused_at = (self._refused_at or time.monotonic()) if refused else None
        try:
            found = msgspec.json.decode(body, type=_Status)
        except msgspec.DecodeError:
            return ["gateway" if status is None else "registry"]
        self.flags = found.flags
        return [
            name
            for name, count in counts.items()
            if sum(not replica.waiting_for for replica in found.services.get(name, ())) < count
        ]

    def set_flags(self, flags: Mapping[str, Any]) -> None:
        status, body = self._request("POST", "/config", {"boundary_hardening": flags})
        if status is None or status >= HTTPStatus.MULTIPLE_CHOICES:
            cause = body.decode(errors="replace") or "the gateway did not answer"
            raise UnavailableError(f"--enforce could not set the flags: {cause}")
        self.flags = msgspec.structs.replace(self.flags or Flags(), **flags)

    def _connection(self) -> http.client.HTTPConnection:
        if self._context is None:
            return http.client.HTTPConnection(self._host, self._port, REQUEST_SECONDS)
        return http.client.HTTPSConnection(
            self._host, self._port, timeout=REQUEST_SECONDS, context=self._context
        )

    def _request(self, method: str, path: str, body: Any = None) -> tuple[int | None, bytes]:
        headers = {"X-API-Key": self._api_key, "Content-Type": "application/json"}
        data = None if body is None else msgspec.json.encode(body)
        try:
            with closing(self._connection()) as connection:
                connection.request(method, f"/api/v1{path}", data, headers)
                response = connection.getresponse()
                return response.status, response.read()
        except (OSError, http.client.HTTPException):
            return None, b""
