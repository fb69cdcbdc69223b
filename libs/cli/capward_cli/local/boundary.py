"""The options that say how closed a mesh is. Its folder remembers them."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from capward.mesh.base.errors import SetupError
from capward.mesh.policy.records import Flags
from capward_cli.local.folder import Folder, State
from capward_cli.local.programs import notify


class Choices(msgspec.Struct, frozen=True):
    """None keeps what the folder has."""

    observe: bool = False
    shared_worker_login: bool | None = None
    tenant_accounts: int | None = None

    def applied_to(self, folder: Folder) -> State:
        """The folder's state with these choices. Writes nothing."""
        state, is_new = folder.load(), not folder.state_file.exists()
        if self.observe and is_new:
            state = replace(state, observe=True, shared_worker_login=True)
        elif self.observe and not (state.observe and state.shared_worker_login):
            notify(
                f"--observe is for a new mesh, so the one in {folder.path} keeps its settings. "
                "To open it, use `capward flags set` and --shared-worker-login."
            )
        if self.shared_worker_login is not None:
            state = replace(state, shared_worker_login=self.shared_worker_login)
        if self.tenant_accounts is not None:
            if self.tenant_accounts < state.tenant_accounts and not is_new:
                raise SetupError(
                    f"--tenant-accounts may only grow: this mesh has {state.tenant_accounts}, "
                    "and a tenant may hold any of them"
                )
            state = replace(state, tenant_accounts=self.tenant_accounts)
        return state


def describe(flags: Flags | None, *, shared_login: bool) -> Iterator[str]:
    """What is enforced and what is not, for `up` to print. `flags` is None if not known."""
    checks = {"a login for each worker": not shared_login}
    if flags:
        attested = flags.worker_attestation == "enforce"
        who = "attestation, but for grandfathered workers"
        checks = {
            "schemas": flags.schema_enforcement == "enforce",
            who if attested and flags.grandfathered else "attestation": attested,
            **checks,
            **({"readiness": True} if flags.worker_readiness_required else {}),
        }
    if enforced := [name for name, is_on in checks.items() if is_on]:
        yield f"Enforced: {', '.join(enforced)}."
    if lacking := [name for name, is_on in checks.items() if not is_on]:
        yield f"Not enforced: {', '.join(lacking)}. `capward doctor` says what that leaves open."
