"""The options that say how closed a mesh is. Its folder remembers them."""

import msgspec
from msgspec.structs import replace

from capward.mesh.base.errors import SetupError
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
        elif self.observe and not state.observe:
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
