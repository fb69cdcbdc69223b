"""The registry's wiring, and its answer to each command."""

import asyncio
import hashlib
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, Final

from capward.errors import CapwardError, RefusedError
from capward.mesh import commands
from capward.mesh.authority import Revision
from capward.mesh.bus import REQUEST_SECONDS
from capward.mesh.records import Role
from capward.mesh.service import Service
from capward.mesh.settings import SetupError
from capward.mesh.times import now_ms, rfc3339
from capward_registry import catalog, config, credentials, keys, topics
from capward_registry.keeper import Keeper
from capward_registry.state import Plan, Rule, State, invalid
from capward_registry.storage import Storage
from capward_registry.tokens import TOKEN_BYTES, Mint
from capward_registry.writer import Writer

ANNOUNCE_SECONDS: Final = 0.5
WRITE_SECONDS: Final = REQUEST_SECONDS - 0.5  # a write that has not begun by then never does
PRIME_SECONDS: Final = 0.5


def _now() -> str:
    return rfc3339(now_ms())


def _deadline() -> float:
    return time.monotonic() + WRITE_SECONDS


def _new_key(name: str, role: Role, key: str) -> commands.KeyIssued:
    return commands.KeyIssued(key, secrets.token_hex(8), name, role, _now())


class Registry:
    def __init__(self, service: Service, keeper: Keeper) -> None:
        self._service = service
        self._keeper = keeper
        self._writer = Writer(service, keeper)
        self._mint = Mint()
        self._compiler = ThreadPoolExecutor(2, "schemas")
        service.cleanup.callback(self._mint.close)
        service.cleanup.callback(self._compiler.shutdown, wait=False, cancel_futures=True)

    async def _write(
        self, action: str, actor: str, rule: Rule, deadline: float = 0, document: str = ""
    ) -> Any:
        return await self._writer.write(action, actor, rule, deadline or _deadline(), document)

    async def read_revision(self, command: commands.ReadRevision) -> Revision:
        return (await self._keeper.current()).head.revision

    async def read_authority(self, command: commands.ReadAuthority) -> commands.AuthorityCopy:
        copy = await self._keeper.current()
        return commands.AuthorityCopy(copy.head.revision, copy.state.entries())

    async def read_bundle(self, command: commands.ReadSchemaBundle) -> commands.SchemaBundle:
        return catalog.bundle((await self._keeper.current()).state.schemas, command.id)

    async def read_schemas(self, command: commands.ReadSchemas) -> dict[str, Any]:
        schemas = (await self._keeper.current()).state.schemas
        return {name: catalog.value_of(schemas[name]) for name in command.ids if name in schemas}

    async def read_config(self, command: commands.ReadConfig) -> dict[str, Any]:
        key = config.key_of(command.scope, command.scope_id)
        return config.read(await self._state_with(key), key)

    async def _state_with(self, key: str) -> State:
        try:
            return (await self._keeper.current([key])).state
        except SetupError as error:
            raise invalid(str(error)) from None

    async def patch_config(self, command: commands.PatchConfig) -> None:
        key, now, deadline = config.key_of(command.scope, command.scope_id), _now(), _deadline()
        await self._state_with(key)  # a document that cannot be read must not fail a batch
        await self._write(
            "config.patch", command.actor, lambda s: config.patch(s, command, now), deadline, key
        )

    async def put_schema(self, command: commands.PutSchema) -> None:
        name, deadline = command.id, _deadline()
        run = asyncio.get_running_loop().run_in_executor
        new = await run(self._compiler, catalog.offered, name, command.schema, now_ms() // 1000)
        while True:
            schemas = (await self._keeper.current()).state.schemas
            basis = await run(self._compiler, catalog.check, schemas, name, new)
            with suppress(catalog.StaleCheckError):
                rule = partial(catalog.put, schema_id=name, new=new, basis=basis)
                await self._write("schema.put", command.actor, rule, deadline)
                return

    async def delete_schema(self, command: commands.DeleteSchema) -> None:
        await self._write("schema.delete", command.actor, lambda s: catalog.delete(s, command.id))

    async def put_topic(self, command: commands.PutTopic) -> Any:
        return await self._write("topic.put", command.actor, lambda s: topics.put(s, command.topic))

    async def delete_topic(self, command: commands.DeleteTopic) -> None:
        await self._write("topic.delete", command.actor, lambda s: topics.delete(s, command.name))

    async def issue_credential(self, command: commands.IssueCredential) -> Any:
        credentials.requested(command)
        deadline = _deadline()
        token, hashed = await self._mint.issue(deadline)
        with suppress(CapwardError):  # without it, the token's first use costs the verifier a hash
            prime = commands.PrimeToken(hashed, hashlib.sha256(token.encode()).hexdigest())
            await self._service.bus.ask(prime, PRIME_SECONDS)
        now = _now()

        def rule(state: State) -> Plan:
            return credentials.issue(state, command, token, hashed, now)

        return await self._write("credential.issue", command.actor, rule, deadline)

    async def revoke_credential(self, command: commands.RevokeCredential) -> None:
        worker_id, actor, now = command.worker_id, command.actor, _now()
        await self._write(
            "credential.revoke", actor, lambda s: credentials.revoke(s, worker_id, actor, now)
        )

    async def issue_key(self, command: commands.IssueKey) -> Any:
        issued = _new_key(command.name, command.role, secrets.token_hex(TOKEN_BYTES))
        return await self._write("key.issue", command.actor, lambda s: keys.issue(s, issued))

    async def revoke_key(self, command: commands.RevokeKey) -> None:
        now = _now()
        await self._write("key.revoke", command.actor, lambda s: keys.revoke(s, command.id, now))


async def wire(service: Service) -> None:
    settings = service.settings

    def seed(state: State) -> Plan:
        admin = _new_key(keys.ADMIN, "admin", settings.api_key)
        return config.seed(state, settings.seed_flags, admin)

    keeper = Keeper(service, Storage(service.redis()), seed)
    await service.persist(keeper.current)
    registry = Registry(service, keeper)
    handlers: dict[type[Any], Any] = {
        commands.ReadRevision: registry.read_revision,
        commands.ReadAuthority: registry.read_authority,
        commands.ReadSchemaBundle: registry.read_bundle,
        commands.ReadSchemas: registry.read_schemas,
        commands.ReadConfig: registry.read_config,
        commands.PatchConfig: registry.patch_config,
        commands.PutSchema: registry.put_schema,
        commands.DeleteSchema: registry.delete_schema,
        commands.PutTopic: registry.put_topic,
        commands.DeleteTopic: registry.delete_topic,
        commands.IssueCredential: registry.issue_credential,
        commands.RevokeCredential: registry.revoke_credential,
        commands.IssueKey: registry.issue_key,
        commands.RevokeKey: registry.revoke_key,
    }

    async def handle(command: Any) -> Any:
        try:
            return await handlers[type(command)](command)
        except RefusedError as error:
            if isinstance(command, commands.Write):
                service.refuse(error.code)
            raise

    for kind in handlers:
        await service.answer(kind, handle)
    service.repeat(keeper.announce, ANNOUNCE_SECONDS)
    service.ready_when("redis", lambda: keeper.in_touch)
