"""The registry's wiring, and its answer to each plain command."""

import secrets
from functools import partial
from typing import Any, Final

from capward.mesh.api.registry import (
    AuthorityCopy,
    DeleteSchema,
    DeleteTopic,
    IssueCredential,
    IssueKey,
    KeyIssued,
    PatchConfig,
    PutSchema,
    PutTopic,
    ReadAuthority,
    ReadConfig,
    ReadRevision,
    ReadSchemaBundle,
    ReadSchemas,
    ReadSigningKey,
    RevokeCredential,
    RevokeKey,
    RotateSigningKey,
    SchemaBundle,
)
from capward.mesh.edge import placement
from capward.mesh.policy.authority import Revision
from capward.mesh.policy.records import Role
from capward.mesh.runtime.service import Service
from capward.mesh.transport.bus import Bus
from capward_registry.bulk_handlers import BulkHandlers
from capward_registry.node_handlers import NodeHandlers
from capward_registry.rules import (
    api_keys,
    catalog,
    config,
    credentials,
    policies,
    pool_map,
    topics,
    trust,
)
from capward_registry.rules.state import DEFAULT_KEY, PACKS_KEY, Plan, Rule, State
from capward_registry.settings import Settings
from capward_registry.store.access import RegistryAccess, deadline, now
from capward_registry.store.live_copy import LiveCopy
from capward_registry.store.storage import Storage
from capward_registry.store.write_stream import WriteStream
from capward_registry.worker_tokens import TOKEN_BYTES

ANNOUNCE_SECONDS: Final = 0.5
COMPILE_SECONDS: Final = 5.0


def _new_key(name: str, role: Role, key: str) -> KeyIssued:
    return KeyIssued(key, secrets.token_hex(8), name, role, now())


class Handlers:
    def __init__(self, bus: Bus, registry: RegistryAccess, live_copy: LiveCopy) -> None:
        self._bus = bus
        self._registry = registry
        self._write = registry.write
        self._live_copy = live_copy

    async def read_revision(self, command: ReadRevision) -> Revision:
        return (await self._live_copy.current()).head.revision

    async def read_authority(self, command: ReadAuthority) -> AuthorityCopy:
        copy = await self._live_copy.current()
        return AuthorityCopy(copy.head.revision, copy.state.entries())

    async def read_bundle(self, command: ReadSchemaBundle) -> SchemaBundle:
        return catalog.bundle((await self._registry.state()).schemas, command.id)

    async def read_schemas(self, command: ReadSchemas) -> dict[str, Any]:
        schemas = (await self._registry.state()).schemas
        return {name: catalog.value_of(schemas[name]) for name in command.ids if name in schemas}

    async def read_config(self, command: ReadConfig) -> dict[str, Any]:
        key = config.key_of(command.scope, command.scope_id)
        return config.read(await self._registry.state([key]), key)

    async def patch_config(self, command: PatchConfig) -> None:
        key, at = config.key_of(command.scope, command.scope_id), now()
        maps_pools = key == DEFAULT_KEY and "pools" in command.data

        def rule(state: State) -> Plan:
            plan = config.patch(state, command, at)
            return pool_map.then_fill(state, plan, at) if maps_pools else plan

        await self._write("config.patch", command.actor, rule, [PACKS_KEY if maps_pools else key])

    async def put_schema(self, command: PutSchema) -> None:
        async def rule_for(checked: catalog.Checked) -> Rule:
            return partial(catalog.put, checked=checked)

        given = {command.id: command.schema}
        await self._registry.write_with_schemas("schema.put", command.actor, given, rule_for)

    async def delete_schema(self, command: DeleteSchema) -> None:
        await self._write("schema.delete", command.actor, lambda s: catalog.delete(s, command.id))

    async def put_topic(self, command: PutTopic) -> Any:
        return await self._write("topic.put", command.actor, lambda s: topics.put(s, command.topic))

    async def delete_topic(self, command: DeleteTopic) -> None:
        await self._write("topic.delete", command.actor, lambda s: topics.delete(s, command.name))

    async def put_policy(self, command: placement.PutPolicy) -> Any:
        until = deadline()
        await self._bus.ask(placement.CompilePolicy(command.policy), COMPILE_SECONDS)
        rule = partial(policies.put, policy=command.policy)
        return await self._write("policy.put", command.actor, rule, until=until)

    async def delete_policy(self, command: placement.DeletePolicy) -> None:
        await self._write(
            "policy.delete", command.actor, partial(policies.delete, name=command.name)
        )

    async def issue_credential(self, command: IssueCredential) -> Any:
        credentials.requested(command, {})
        until = deadline()
        token, hashed = await self._registry.new_token(until)
        rule = partial(credentials.issue, command=command, token=token, hashed=hashed, now=now())
        return await self._write("credential.issue", command.actor, rule, until=until)

    async def revoke_credential(self, command: RevokeCredential) -> None:
        worker_id, actor, at = command.worker_id, command.actor, now()
        await self._write(
            "credential.revoke", actor, lambda s: credentials.revoke(s, worker_id, actor, at)
        )

    async def read_signing_key(self, command: ReadSigningKey) -> tuple[str, str]:
        return trust.current(await self._registry.state([trust.PRIVATE_KEY]))

    async def rotate_signing_key(self, command: RotateSigningKey) -> None:
        rule = partial(trust.rotate, now=now())
        await self._write("trust.rotate", command.actor, rule, [trust.PRIVATE_KEY])

    async def issue_key(self, command: IssueKey) -> Any:
        issued = _new_key(command.name, command.role, secrets.token_hex(TOKEN_BYTES))
        return await self._write("key.issue", command.actor, lambda s: api_keys.issue(s, issued))

    async def revoke_key(self, command: RevokeKey) -> None:
        at = now()
        await self._write("key.revoke", command.actor, lambda s: api_keys.revoke(s, command.id, at))


async def wire(service: Service[Settings]) -> None:
    settings = service.settings

    def seed(state: State) -> Plan:
        admin = _new_key(api_keys.ADMIN, "admin", settings.api_key)
        return config.seed(state, settings.seed_flags.as_flags(), admin)

    storage = Storage(redis := service.redis())
    stream = WriteStream(service.bus, settings.stream_replicas) if settings.fails_over else None
    live_copy = LiveCopy(service, storage, seed, stream)
    await service.retry_outages(live_copy.current)
    registry = RegistryAccess(service, live_copy, storage)
    basic, bulk = Handlers(service.bus, registry, live_copy), BulkHandlers(service, registry)
    await service.retry_outages(bulk.fill_from_pool_map)
    first_keys = partial(trust.rotate, now=now(), only_if_missing=True)
    await service.retry_outages(
        lambda: registry.write("trust.seed", service.name, first_keys, [trust.PRIVATE_KEY])
    )
    handlers: dict[type[Any], Any] = {
        ReadRevision: basic.read_revision,
        ReadAuthority: basic.read_authority,
        ReadSchemaBundle: basic.read_bundle,
        ReadSchemas: basic.read_schemas,
        ReadConfig: basic.read_config,
        PatchConfig: basic.patch_config,
        PutSchema: basic.put_schema,
        DeleteSchema: basic.delete_schema,
        PutTopic: basic.put_topic,
        DeleteTopic: basic.delete_topic,
        placement.PutPolicy: basic.put_policy,
        placement.DeletePolicy: basic.delete_policy,
        IssueCredential: basic.issue_credential,
        RevokeCredential: basic.revoke_credential,
        ReadSigningKey: basic.read_signing_key,
        RotateSigningKey: basic.rotate_signing_key,
        IssueKey: basic.issue_key,
        RevokeKey: basic.revoke_key,
    }
    handlers |= bulk.handlers() | NodeHandlers(service, registry, redis).handlers()

    for kind, handler in handlers.items():
        await service.answer(kind, handler)
    service.repeat(live_copy.announce, ANNOUNCE_SECONDS)
    service.ready_when("redis", lambda: live_copy.is_confirmed)
