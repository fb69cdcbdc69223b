"""`capward credential`."""

from typing import Annotated, Any

import typer

from capward.errors import Code, RefusedError
from capward.mesh.base.times import now_ms, parse_rfc3339, rfc3339
from capward.mesh.protocol.names import topic_matches
from capward_cli import output
from capward_cli.api import Api, segment
from capward_cli.arguments import seconds_of, several
from capward_cli.exits import InputError

app = typer.Typer(help="Who may work, in which pools and on which topics.")

Id = Annotated[str, typer.Argument(help="A worker id, or a prefix such as 'ocr-*'.")]
Pools = Annotated[list[str] | None, typer.Option("--pool", help="An allowed pool. Repeatable.")]
Topics = Annotated[
    list[str] | None, typer.Option("--topic", help="An allowed topic; * and > match. Repeatable.")
]
SubmitTopics = Annotated[
    list[str] | None, typer.Option("--submit-topic", help="Allow child jobs there. Repeatable.")
]
Tenants = Annotated[
    list[str] | None,
    typer.Option("--tenant", help="Give it only this tenant's jobs. Repeatable."),
]
Expires = Annotated[
    str | None, typer.Option(help="A duration such as 30d, an RFC 3339 time, or never.")
]
Node = Annotated[str | None, typer.Option(help="The node that its holder runs on.")]
Source = Annotated[
    str | None, typer.Option("--evidence-source", help="Let it report on --node, as this source.")
]
LinkFlag = Annotated[bool, typer.Option("--link", help="Let it fetch the declaration of --node.")]
Overlap = Annotated[str, typer.Option(help="How long the old token still counts, such as 1h.")]


def expiry(text: str | None) -> str | None:
    if text is None or text.lower() == "never":
        return None
    return text if "-" in text else rfc3339(now_ms() + round(1000 * seconds_of(text, "--expires")))


def grants(api: Api, pools: list[str] | None, topics: list[str] | None) -> dict[str, Any]:
    """Without pools, those of the topics."""
    if not (allowed := several(topics)):
        raise InputError("a credential without --topic allows nothing. For all: --topic 'job.>'")
    in_pools = several(pools) or [
        pool
        for topic in api.get("/topics")["items"]
        if any(topic_matches(pattern, topic["name"]) for pattern in allowed)
        for pool in (topic["pool"], *topic.get("pools", ()))
    ]
    if not in_pools:
        raise InputError("no registered topic matches --topic, so name a pool with --pool")
    return {"allowed_pools": in_pools, "allowed_topics": allowed}


def replacement(
    old: dict[str, Any], given: dict[str, list[str] | None], expires: str | None, overlap: str
) -> dict[str, Any]:
    """Lists that are not given are kept, and so is the length of its life."""
    body = {name: old.get(name) if new is None else several(new) for name, new in given.items()}
    ends = expiry(expires)
    if expires is None and old.get("expires_at"):
        ends = rfc3339(
            now_ms() + parse_rfc3339(old["expires_at"]) - parse_rfc3339(old["created_at"])
        )
    return body | {"expires_at": ends, "overlap_seconds": seconds_of(overlap, "--overlap")}


def _issue(api: Api, body: dict[str, Any]) -> None:
    issued = api.post("/workers/credentials", body)
    output.hint(f"The token of {issued['worker_id']}. It is shown only this once:")
    output.result(issued, issued["token"])


@app.command()
def create(
    id: Id,
    pools: Pools = None,
    topics: Topics = None,
    submit_topics: SubmitTopics = None,
    expires: Expires = None,
    node: Node = None,
    source: Source = None,
    link: LinkFlag = False,
    tenants: Tenants = None,
) -> None:
    """Issue a credential and print its token. Without --pool, the topics' pools are allowed."""
    with Api.discover() as api:
        body: dict[str, Any] = {"worker_id": id, "expires_at": expiry(expires)}
        body |= {"node": node or "", "evidence_source": source or "", "node_link": link}
        body |= {"tenants": tenants or []}
        if topics or not (source or link):
            body |= grants(api, pools, topics)
        if (old := api.credential(id)) and not old.get("revoked_at"):
            raise RefusedError(
                Code.CONFLICT, f"{id} has a credential. `capward credential rotate` replaces it."
            )
        _issue(api, body | {"submit_topics": several(submit_topics)})


@app.command()
def rotate(
    id: Id,
    pools: Pools = None,
    topics: Topics = None,
    submit_topics: SubmitTopics = None,
    overlap: Overlap = "0",
    expires: Expires = None,
    node: Node = None,
    source: Source = None,
    tenants: Tenants = None,
    all_tenants: Annotated[bool, typer.Option("--all-tenants", help="Lift --tenant.")] = False,
) -> None:
    """Issue a new token, which ends the old one and any revocation. Lists not given are kept."""
    if tenants and all_tenants:
        raise InputError("give --tenant or --all-tenants, not both")
    given = {"allowed_pools": pools, "allowed_topics": topics, "submit_topics": submit_topics}
    with Api.discover() as api:
        if (old := api.credential(id)) is None:
            raise RefusedError(Code.NOT_FOUND, f"{id} has no credential. Create one.")
        body: dict[str, Any] = {"worker_id": id, "node": node, "evidence_source": source}
        body |= {"tenants": [] if all_tenants else tenants}
        _issue(api, body | replacement(old, given, expires, overlap))


def _old_token(credential: dict[str, Any]) -> str:
    if (old := credential.get("previous_token")) and parse_rfc3339(old["valid_until"]) > now_ms():
        return f"until {old['valid_until']}, last used {old.get('last_used_at', 'never')}"
    return ""


@app.command("list")
def list_credentials() -> None:
    """List credentials, revoked ones too."""
    with Api.discover() as api:
        found = api.get("/workers/credentials")["items"]
    grant = ("worker_id", "allowed_pools", "allowed_topics", "submit_topics", "tenants", "node")
    columns = (*grant, "last_used_at", "expires_at", "revoked_at")
    empty = "No credentials yet. Issue one with `capward credential create`."
    output.listing(found, columns, empty, old_token=_old_token)


@app.command()
def revoke(id: Id) -> None:
    """Revoke a credential, or one worker under a prefix. Its running jobs move."""
    with Api.discover() as api:
        api.delete(f"/workers/credentials/{segment(id)}")
    output.result({"worker_id": id}, f"Revoked {id}.")
