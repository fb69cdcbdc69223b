"""`capward placement`."""

import typer

app = typer.Typer(help="Placement policies and node evidence.")
