"""Worker credentials. A token is shown once, when it is issued. Its hash is never shown."""

from typing import Final

import msgspec
from litestar import Response, delete, get, post
from litestar.params import FromPath, JSONBody

from capward.mesh.api.registry import IssueCredential, RevokeCredential
from capward.mesh.api.verifier import ReadLastUses
from capward.mesh.base.times import rfc3339
from capward.mesh.policy.authority import fingerprint
from capward.mesh.policy.records import WorkerCredential, load
from capward_gateway.access import ADMINS
from capward_gateway.calls import Call, or_created

USES_SECONDS: Final = 2.0


class _Enrolment(msgspec.Struct, frozen=True, kw_only=True):
    """The fields that are the same in a request and in an answer."""

    proof_public_key: str | None = None
    proof_key_id: str | None = None
    agent_id: str | None = None
    tenant_id: str | None = None
    node: str | None = None
    evidence_source: str | None = None
    node_link: bool | None = None
    tenants: tuple[str, ...] | None = None


class CredentialBody(_Enrolment, frozen=True, forbid_unknown_fields=True):
    """`worker_id` may be a prefix that ends in `*`. An empty allow-list allows nothing.

    `submit_topics` are those on which the worker may submit child jobs. On a rotation the
    token before counts for `overlap_seconds` more. `proof_public_key` (P-256, PEM) enrols the
    worker for CAP's trust exchange; it and the fields after it stay unless they are given.
    `node` is where the holder runs. With `evidence_source` it may report on that node, and with
    `node_link` fetch its declaration. With `tenants` the worker gets only those tenants' jobs;
    an empty list serves all again.
    """

    worker_id: str
    allowed_pools: tuple[str, ...] | None = None
    allowed_topics: tuple[str, ...] | None = None
    submit_topics: tuple[str, ...] | None = None
    expires_at: str | None = None
    overlap_seconds: float | None = None


class PreviousToken(msgspec.Struct, frozen=True, omit_defaults=True):
    valid_until: str
    last_used_at: str | None = None


class Credential(_Enrolment, frozen=True, omit_defaults=True):
    worker_id: str
    allowed_pools: tuple[str, ...]
    allowed_topics: tuple[str, ...]
    created_by: str
    created_at: str
    pack_id: str | None = None
    revoked_at: str | None = None
    submit_topics: tuple[str, ...] = ()
    expires_at: str | None = None
    last_used_at: str | None = None
    previous_token: PreviousToken | None = None


class IssuedCredential(Credential, frozen=True, kw_only=True):
    token: str


class CredentialList(msgspec.Struct, frozen=True):
    items: list[Credential]


@get("/workers/credentials", roles=ADMINS)
async def list_credentials(call: Call) -> CredentialList:
    """List credentials by worker id, revoked ones included.

    Last uses may be 5 s behind, and are left out while no verifier answers.
    """
    credentials = (await call.gateway.registry.confirmed()).credentials
    uses = await call.gateway.if_answered(ReadLastUses(), USES_SECONDS) or {}

    def last_use(hashed: str) -> str | None:
        return rfc3339(at_ms) if (at_ms := uses.get(fingerprint(hashed))) else None

    def listed(credential: WorkerCredential) -> Credential:
        old = credential.previous
        return msgspec.structs.replace(
            _view(credential),
            last_used_at=last_use(credential.credential_hash),
            previous_token=old and PreviousToken(old.valid_until, last_use(old.credential_hash)),
        )

    return CredentialList([listed(credentials[name]) for name in sorted(credentials)])


@post(
    "/workers/credentials",
    roles=ADMINS,
    status_code=200,
    responses=or_created(IssuedCredential),
    errors=[404, 409],
)
async def issue_credential(
    call: Call, data: JSONBody[CredentialBody]
) -> Response[IssuedCredential]:
    """Issue a credential (201), or rotate it (200).

    Rotation replaces the allow-lists and clears a revocation. The token is shown only here.
    """
    given = {name: v for name, v in msgspec.structs.asdict(data).items() if v is not None}
    issued = await call.ask(IssueCredential(**given, actor=call.actor))
    record = load(WorkerCredential, issued.record | {"previous": None})
    answer = IssuedCredential(**msgspec.structs.asdict(_view(record)), token=issued.token)
    return Response(answer, status_code=201 if issued.created else 200)


@delete("/workers/credentials/{worker_id:path}", roles=ADMINS, errors=[404])
async def revoke_credential(call: Call, worker_id: FromPath[str]) -> None:
    """Revoke a credential. The record stays, with `revoked_at`."""
    await call.ask(RevokeCredential(worker_id, actor=call.actor))


def _view(credential: WorkerCredential) -> Credential:
    view = msgspec.convert(credential, Credential, from_attributes=True)
    return msgspec.structs.replace(view, tenants=credential.tenants or None)
