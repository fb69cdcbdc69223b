"""Worker credentials. A token is in one answer only, and a hash in none."""

import msgspec

from capward.mesh.commands import IssueCredential, RevokeCredential
from capward.mesh.records import WorkerCredential, load
from capward_gateway.access import ADMINS
from capward_gateway.routing import Call, Routes

routes = Routes()


class CredentialBody(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`worker_id` may be a prefix that ends in `*`. An empty allow-list allows nothing.

    `submit_topics` are those on which the worker may submit child jobs.
    """

    worker_id: str
    allowed_pools: tuple[str, ...] | None = None
    allowed_topics: tuple[str, ...] | None = None
    submit_topics: tuple[str, ...] | None = None


class Credential(msgspec.Struct, frozen=True, omit_defaults=True):
    worker_id: str
    allowed_pools: tuple[str, ...]
    allowed_topics: tuple[str, ...]
    created_by: str
    created_at: str
    pack_id: str | None = None
    revoked_at: str | None = None
    submit_topics: tuple[str, ...] = ()


class IssuedCredential(Credential, frozen=True, kw_only=True):
    token: str


class CredentialList(msgspec.Struct, frozen=True):
    items: list[Credential]


@routes.add("GET", "/workers/credentials", ADMINS)
async def list_credentials(call: Call) -> CredentialList:
    """List credentials by worker id, revoked ones included."""
    credentials = (await call.gateway.replica.confirmed()).credentials
    return CredentialList([_view(credentials[name]) for name in sorted(credentials)])


@routes.add("POST", "/workers/credentials", ADMINS, 201, 404, 409)
async def issue_credential(call: Call, body: CredentialBody) -> IssuedCredential:
    """Issue a credential (201), or rotate it (200).

    Rotation replaces the allow-lists and clears a revocation. The token is shown only here.
    """
    lists = (body.allowed_pools or (), body.allowed_topics or (), body.submit_topics or ())
    issued = await call.ask(IssueCredential(body.worker_id, *lists, actor=call.actor))
    call.created = issued.created
    record = load(WorkerCredential, issued.record | {"previous": None})
    return IssuedCredential(**msgspec.structs.asdict(_view(record)), token=issued.token)


@routes.add("DELETE", "/workers/credentials/{worker_id:path}", ADMINS, 400, 404)
async def revoke_credential(call: Call, worker_id: str) -> None:
    """Revoke a credential. The record stays, with `revoked_at`."""
    await call.ask(RevokeCredential(worker_id, actor=call.actor))


def _view(credential: WorkerCredential) -> Credential:
    return msgspec.convert(credential, Credential, from_attributes=True)
