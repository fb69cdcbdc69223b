"""Making worker tokens and their hashes."""

import asyncio
import os
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Final

from argon2 import PasswordHasher

from capward.errors import UnavailableError

TOKEN_BYTES: Final = 32
HASHING_THREADS: Final = 4  # each hash takes 64 MiB
_ARGON2: Final = PasswordHasher(
    time_cost=3, memory_cost=65536, parallelism=1, hash_len=32, salt_len=16
)


class TokenIssuer:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(min(HASHING_THREADS, os.cpu_count() or 1), "argon2")

    async def issue(self, deadline: float) -> tuple[str, str]:
        """A new token and its hash. Past the monotonic deadline, nobody waits for one."""

        def make() -> tuple[str, str]:
            if time.monotonic() > deadline:
                raise UnavailableError(
                    "the registry is busy hashing tokens, and changed nothing. "
                    "Issue fewer credentials at a time."
                )
            token = secrets.token_hex(TOKEN_BYTES)
            return token, _ARGON2.hash(token)

        return await asyncio.get_running_loop().run_in_executor(self._pool, make)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
