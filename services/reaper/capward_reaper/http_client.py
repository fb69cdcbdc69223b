"""The base of the two HTTP adapters, which close their connections at the end of a `with`."""

from typing import Self

import httpx


class HttpClient:
    def __init__(self, client: httpx.Client) -> None:
        self._client = client

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._client.close()
