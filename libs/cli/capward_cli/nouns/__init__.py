"""The commands of the form `capward NOUN VERB`, one module for each noun."""

import typer

from capward_cli.nouns import (
    credential,
    dlq,
    evidence,
    explain,
    flags,
    import_,
    job,
    key,
    kube,
    node,
    pack,
    placement,
    pods,
    rollout,
    schema,
    tenant,
    topic,
    trust,
    worker,
)


def register(app: typer.Typer) -> None:
    records = (topic, schema, credential, tenant, key, trust, flags, pack, import_, rollout)
    for noun in (*records, worker, job, dlq, explain, evidence, pods, placement, kube, node):
        name = noun.__name__.rpartition(".")[2].removesuffix("_")
        app.add_typer(noun.app, name=name, no_args_is_help=True)
