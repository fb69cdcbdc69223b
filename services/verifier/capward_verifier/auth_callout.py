"""Answering NATS's auth callout: who may log in, to which account, and with which rights."""

from typing import Any, Final

from nats.aio.client import Client
from nats.aio.msg import Msg

from capward.errors import Code, RefusedError
from capward.mesh.base.fair_share import FairShare
from capward.mesh.base.times import now_ms
from capward.mesh.policy import api_keys, bus_rights, callers
from capward.mesh.policy.authority import Authority, hash_api_key
from capward.mesh.policy.records import ApiKey
from capward.mesh.protocol.names import from_nats_user
from capward.mesh.runtime.registry_copy import RegistryCopy
from capward.mesh.runtime.service import Service
from capward.mesh.transport.nats_jwt import AUTH, Issuer, claims_in
from capward_verifier.connection_quota import ConnectionQuota
from capward_verifier.ended_logins import rights_of
from capward_verifier.settings import Settings
from capward_verifier.worker_logins import WorkerLogins

OPEN_LOGINS: Final = 4096  # of which one party may hold half
# The server ignores these for a callout's users, and applies those of the account.
_NO_LIMITS: Final = dict.fromkeys(("subs", "data", "payload"), -1)


def _login_in(request: dict[str, Any]) -> tuple[str, str]:
    """The name and the secret. A key may also come alone, as NATS's token."""
    options = request["connect_opts"]
    return options.get("user", ""), options.get("pass") or options.get("auth_token", "")


def _key_for(authority: Authority, user: str, secret: str) -> ApiKey | None:
    if user:
        return api_keys.find_login(authority, user, secret, now_ms())
    return api_keys.find(authority, secret, now_ms())


class AuthCallout:
    def __init__(
        self,
        service: Service[Settings],
        registry: RegistryCopy,
        workers: WorkerLogins,
        quota: ConnectionQuota,
        nats: Client,
    ) -> None:
        self._service = service
        self._registry = registry
        self._workers = workers
        self._quota = quota
        self._nats = nats
        self._issuer = Issuer(service.settings.callout_key)
        self._places = FairShare(OPEN_LOGINS)

    async def start(self) -> None:
        await self._nats.subscribe(AUTH, self._service.name, self._on_request)

    async def _on_request(self, message: Msg) -> None:
        request = claims_in(message.data)["nats"]
        party = self._party_of(*_login_in(request))
        if self._places.take(party):
            answering = self._service.spawn(self._answer(request, message.reply))
            answering.add_done_callback(lambda _: self._places.release(party))
        else:  # no answer, since a client takes a refusal for a wrong secret
            self._service.refuse(Code.OVERLOADED)

    def _party_of(self, user: str, secret: str) -> str:
        """Whose share this login waits in. All who are unknown have one together."""
        authority = self._registry.authority
        if key := _key_for(authority, user, secret):
            return f"tenant {key.tenant}"
        credential = authority.credential_for(from_nats_user(user))
        return f"worker {credential.worker_id}" if credential else ""

    async def _answer(self, request: dict[str, Any], reply: str) -> None:
        """Without an answer, the server turns the client away."""
        try:
            try:
                verdict = {"jwt": self._user_jwt(request, await self._admit(request))}
            except RefusedError as error:
                self._service.refuse(error.code)
                verdict = {"error": f"{error.code}: {error.refusal.message}"}  # for NATS's log
            body = verdict | {"type": "authorization_response"}
            answer = self._issuer.jwt(request["user_nkey"], request["server_id"]["id"], body)
            await self._nats.publish(reply, answer.encode())
        except Exception as error:
            if not self._service.is_outage(error):
                self._service.report_bug()

    async def _admit(self, request: dict[str, Any]) -> str:
        """The connection's name. A key and a worker may share a name: the secret says which."""
        user, secret = _login_in(request)
        authority = await self._registry.confirmed()
        if (key := _key_for(authority, user, secret)) is None:
            worker_id = from_nats_user(user)
            proof = await self._workers.check(authority, worker_id, secret)
            return f"{worker_id} {proof.credential}"
        account = bus_rights.of_key(authority, key).account
        if key.tenant:
            connection_id = f"{request['server_id']['id']} {request['client_info']['id']}"
            quota = authority.quotas_of(key.tenant).connections
            await self._quota.take(account, connection_id, quota)
        return callers.connection_name(key.id, hash_api_key(secret))

    def _user_jwt(self, request: dict[str, Any], name: str) -> str:
        """Judged once more, with no wait before the answer.

        A revocation that arrives later finds the connection in the server's list, and closes it.
        """
        account, publish, subscribe = rights_of(self._registry.authority, name)
        body = {"pub": {"allow": publish}, "sub": {"allow": subscribe}, "type": "user"}
        return self._issuer.jwt(request["user_nkey"], account, body | _NO_LIMITS, name)
