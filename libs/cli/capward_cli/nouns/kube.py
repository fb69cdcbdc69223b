"""`capward kube`."""

import typer

app = typer.Typer(help="Placement in Kubernetes.")
