"""The commands that talk to a running mesh, one module per noun."""

import typer

from capward_cli.nouns import (
    backup,
    credential,
    declarations,
    dlq,
    evidence,
    explain,
    flags,
    import_,
    job,
    key,
    kube,
    node,
    node_mesh,
    pack,
    placement,
    pods,
    rollout,
    schema,
    shows,
    status,
    topic,
    trust,
    worker,
)


def register(app: typer.Typer) -> None:
    for command in (status.status, backup.backup, backup.restore, shows.demo, shows.bench):
        app.command()(command)
    for declaring in (declarations.plan, declarations.apply, declarations.export):
        app.command()(declaring)
    for command in node_mesh.COMMANDS:
        node.app.command()(command)
    records = (topic, schema, credential, key, trust, flags, pack, import_, rollout)
    for noun in (*records, worker, job, dlq, explain, evidence, pods, placement, kube, node):
        name = noun.__name__.rpartition(".")[2].removesuffix("_")
        app.add_typer(noun.app, name=name, no_args_is_help=True)
