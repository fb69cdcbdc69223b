"""`capward kube`. It prints manifests, and talks to no cluster."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from capward_cli import output
from capward_cli.exits import InputError

if TYPE_CHECKING:
    from capward_kube.manifests import Certificates

app = typer.Typer(help="Placement in Kubernetes (experimental).")

Home = Annotated[str, typer.Option(help="The namespace in which capward runs.")]


def print_manifests(items: list[dict[str, Any]]) -> None:
    from capward.mesh.kubernetes.objects import to_yaml

    listed = {"apiVersion": "v1", "kind": "List", "items": items}
    output.result(listed, *to_yaml(items).splitlines())


def issue_certificates(folder: Path, host: str) -> "Certificates":
    """New certificates for the service at `host` and for its scheduler, from the folder's CA."""
    from capward_cli.local import certificates
    from capward_kube.manifests import Certificates

    def pair(files: certificates.Files) -> tuple[bytes, bytes]:
        return Path(files.cert).read_bytes(), Path(files.key).read_bytes()

    try:
        # A mesh's folder has the same file names, and its certificate must not be replaced.
        if (folder / "server.pem").exists() and not (folder / "scheduler.pem").exists():
            raise InputError(f"{folder} holds another server's certificate. Name a new folder.")
        scheduler = certificates.issue_client(folder, "scheduler")
        server = certificates.issue(folder, [host])
        return Certificates(Path(server.ca).read_bytes(), pair(server), pair(scheduler))
    except OSError as error:
        raise InputError(f"--certificates {folder} cannot be used ({error.strerror})") from None


@app.command()
def render(
    mesh_url: Annotated[str, typer.Option(help="The gateway, as Pods reach it.")],
    certificates: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Keep a CA here, and print the TLS Secrets too."),
    ] = None,
    image: Annotated[str | None, typer.Option(help="Built from deploy/Dockerfile.")] = None,
    scheduler_image: Annotated[
        str | None, typer.Option(help="kube-scheduler, in the cluster's version. Default: 1.34.3.")
    ] = None,
    mesh_ca: Annotated[
        bool, typer.Option("--mesh-ca", help="Trust ca.crt in the Secret capward-kube.")
    ] = False,
    home: Home = "capward",
) -> None:
    """Print the extender, its scheduler, the webhook and their RBAC, for kubectl apply."""
    from capward_kube import manifests

    images = {"image": image, "scheduler_image": scheduler_image}
    options: dict[str, Any] = {name: each for name, each in images.items() if each is not None}
    options |= {"home": home, "mesh_ca": mesh_ca}
    items = manifests.render(mesh_url, **options)  # checks them before any file is written
    if certificates:
        issued = issue_certificates(certificates, manifests.host_name(home))
        items = manifests.render(mesh_url, certificates=issued, **options)
    else:
        output.note("Without --certificates, the TLS Secrets and the caBundle are left to you.")
    print_manifests(items)


@app.command()
def tenant(
    namespace: Annotated[str, typer.Argument(help="The namespace to protect.")],
    policy: Annotated[str, typer.Option(help="The placement policy of all its Pods.")],
    user: Annotated[list[str] | None, typer.Option(help="May run Pods there. Repeatable.")] = None,
    group: Annotated[list[str] | None, typer.Option(help="The same for a group.")] = None,
    home: Home = "capward",
) -> None:
    """Print a protected namespace and its RBAC, for kubectl apply."""
    from capward_kube import tenants

    items = tenants.render(namespace, policy, users=user or (), groups=group or (), home=home)
    print_manifests(items)
