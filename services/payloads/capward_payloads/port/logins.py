"""Who a name and a password stand for, and whether that still holds later."""

import hashlib
import hmac
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Final, Literal

from capward.errors import Code, RefusedError, UnavailableError
from capward.mesh.api.verifier import CheckWorkerLogin
from capward.mesh.base.times import now_ms
from capward.mesh.policy import api_keys, attestation
from capward.mesh.policy.attestation import Proof
from capward.mesh.policy.authority import Authority, hash_api_key
from capward.mesh.protocol import names
from capward.mesh.protocol.workers import Standing
from capward.mesh.runtime.registry_copy import RegistryCopy
from capward.mesh.runtime.service import Service
from capward_payloads.operations import Party, Publisher, Worker
from capward_payloads.settings import Settings

KNOWN_TOKENS: Final = 20_000  # workers' logins that need not be put to the verifier again
VERIFIER_SECONDS: Final = 4.0

# Whose limits a connection counts against, and that one's name.
Holder = tuple[Literal["tenant", "worker", "operator"], str]

_WRONG: Final = (
    "the name or the password is wrong, or no longer in force. A worker logs in with its id and "
    "token, and a publisher with an API key's name and the key."
)


@dataclass(frozen=True)
class Login:
    party: Party
    holder: Holder
    in_force: Callable[[Authority], bool] = lambda _: True
    token: str = field(default="", repr=False)  # a worker's own


class Logins:
    def __init__(self, service: Service[Settings], registry: RegistryCopy) -> None:
        self._settings, self._bus, self._registry = service.settings, service.bus, registry
        self._proofs: dict[tuple[str, bytes], Proof] = {}  # by id and the token's digest

    async def check(self, user: bytes, password: bytes) -> Login:
        """Raise RefusedError for a wrong login, and an outage's error if nobody can tell now."""
        name, secret = user.decode(errors="replace"), password.decode(errors="replace")
        if name == "publisher" and _matches(password, self._settings.publisher_password):
            return Login(Publisher(names.ALL_TENANTS), ("operator", name))
        if name == "worker" and _matches(password, self._settings.worker_password):
            return Login(Worker("", shared=True), ("operator", name))
        if login := self._known(await self._registry.current(), name, secret):
            return login
        authority = await self._registry.confirmed()  # it may have been issued just now
        if login := self._known(authority, name, secret):
            return login
        if not (secret and names.is_worker_id(name) and authority.credential_for(name)):
            raise RefusedError(Code.UNAUTHENTICATED, _WRONG)
        await self._ask_verifier(name, secret)
        if login := self._known(self._registry.authority, name, secret):
            return login
        raise RefusedError(Code.UNAUTHENTICATED, _WRONG)

    async def renew(self, logins: Iterable[Login]) -> None:
        """Tell the verifier which workers still use their own login, and so not the shared one."""
        for worker_id, token in {
            each.holder[1]: each.token for each in logins if each.token
        }.items():
            await self._ask_verifier(worker_id, token)

    def _known(self, authority: Authority, name: str, secret: str) -> Login | None:
        if key := api_keys.find_login(authority, name, secret, now_ms()):
            if key.role not in ("admin", "publisher", "viewer", "worker"):
                raise RefusedError(Code.FORBIDDEN, f"a key of the role {key.role} has no payloads")
            digest, rights = hash_api_key(secret), (key.tenant, key.role)

            def unchanged(authority: Authority) -> bool:
                found = api_keys.find_by_hash(authority, digest, now_ms())
                return found is not None and (found.tenant, found.role) == rights

            party = Publisher(key.tenant, key.role in ("admin", "publisher"), key.role == "worker")
            holder: Holder = ("tenant", key.tenant) if key.tenant else ("operator", key.id)
            return Login(party, holder, unchanged)
        if (proof := self._proofs.get((name, _digest(secret.encode())))) is None:
            return None

        def attests(authority: Authority) -> bool:
            judgement = attestation.judge(authority, name, proof, now_ms(), mode="enforce")
            return judgement.standing == Standing.ATTESTED

        return (
            Login(Worker(name), ("worker", name), attests, secret) if attests(authority) else None
        )

    async def _ask_verifier(self, worker_id: str, token: str) -> None:
        try:
            proof = await self._bus.ask(CheckWorkerLogin(worker_id, token), VERIFIER_SECONDS)
        except RefusedError as error:
            if error.code in (Code.UNAVAILABLE, Code.OVERLOADED, Code.INTERNAL_ERROR):
                raise UnavailableError("the verifier cannot check a token now") from None
            return
        self._proofs[worker_id, _digest(token.encode())] = proof
        if len(self._proofs) > KNOWN_TOKENS:
            del self._proofs[next(iter(self._proofs))]


def _digest(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()


def _matches(offered: bytes, password: str) -> bool:
    return bool(password) and hmac.compare_digest(_digest(offered), _digest(password.encode()))
