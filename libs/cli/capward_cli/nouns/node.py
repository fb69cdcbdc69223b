"""`capward node`."""

import typer

app = typer.Typer(help="Declare what stands on a node.")
