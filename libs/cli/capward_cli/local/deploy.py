"""`capward deploy render`. It imports what it needs when it runs."""

from typing import Annotated

import typer

from capward.mesh.base.errors import SetupError
from capward_cli import output
from capward_cli.arguments import Directory
from capward_cli.local.commands import (
    Identities,
    Names,
    Observe,
    SharedLogin,
    TenantAccounts,
    Tls,
    TlsCa,
    TlsCert,
    TlsKey,
    setup_errors,
)

app = typer.Typer(help="Run a mesh on your own NATS and Redis.")


@app.command()
def render(
    directory: Directory = None,
    nats: Annotated[
        str,
        typer.Option(
            help="Where everyone reaches NATS. Three or more, with commas, make a cluster."
        ),
    ] = "127.0.0.1:4222",
    nats_routes: Annotated[
        str, typer.Option(help="Where the nodes reach each other. Default: each port plus 2000.")
    ] = "",
    redis: Annotated[
        str,
        typer.Option(help="Where services reach Redis. With --sentinels, its replicas follow."),
    ] = "127.0.0.1:6379",
    sentinels: Annotated[str, typer.Option(help="Three or more Sentinels, with commas.")] = "",
    payloads: Annotated[
        str, typer.Option(help="Where stock SDKs reach the payloads service.")
    ] = "127.0.0.1:6380",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The gateway's HTTP port.")] = 8081,
    grpc_port: Annotated[int, typer.Option(min=1, max=65535, help="Its gRPC port.")] = 9080,
    name: Names = None,
    tls: Tls = False,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    tls_ca: TlsCa = None,
    worker_identities: Identities = False,
    observe: Observe = False,
    shared_worker_login: SharedLogin = None,
    tenant_accounts: TenantAccounts = None,
) -> None:
    """Write server configuration, settings and logins. Existing secrets are kept."""
    from capward_cli.local import clusters, own_servers, provision
    from capward_cli.local.boundary import Choices
    from capward_cli.local.exposure import Exposure
    from capward_cli.local.folder import Folder
    from capward_cli.local.ports import LOOPBACK, Ports

    folder = Folder(directory)
    with setup_errors():
        exposure = Exposure.from_options(
            LOOPBACK, name, tls_cert, tls_key, tls_ca, secure=tls, allow_plaintext=False
        )
        exposure.check_files()
        if sentinels and tls_cert and not tls_ca:
            raise SetupError("--sentinels with --tls-cert needs --tls-ca: replicas trust only that")
        servers = provision.Addresses(nats, redis, exposure.secure, sentinels, payloads)
        ports = Ports(http=port, grpc=grpc_port)
        clusters.check(folder, servers, nats_routes)
        choices = Choices(observe, shared_worker_login, tenant_accounts)
        with provision.prepared(folder, servers, choices) as state:
            written = own_servers.complete(folder, state, servers, ports, nats_routes, exposure)
    output.result(written, *own_servers.next_steps(written).splitlines())
