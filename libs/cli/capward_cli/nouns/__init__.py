"""The commands that talk to a running mesh, one module per noun."""

import typer

from capward_cli.nouns import (
    credential,
    dlq,
    evidence,
    flags,
    job,
    key,
    schema,
    shows,
    status,
    topic,
    worker,
)


def register(app: typer.Typer) -> None:
    for command in (status.status, shows.demo, shows.bench):
        app.command()(command)
    for noun in (topic, schema, credential, key, flags, worker, job, dlq, evidence):
        app.add_typer(noun.app, name=noun.__name__.rpartition(".")[2], no_args_is_help=True)
