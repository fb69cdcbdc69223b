"""Takes guards out of running services, to show that the checker notices.

Python loads this file at start-up when its folder is on PYTHONPATH. REMOVED_GUARDS names them.
"""

import os
import sys

LATE_SECONDS = 0.3
BEHIND_SECONDS = 60.0


def first_decision(service):
    """A job id that comes again is admitted again."""
    if service == "dispatcher":
        from capward_dispatcher import script

        source, guard = script.source(), "if known and known.state then"
        assert source.count(guard) == 1
        _replace(script, "source", lambda: source.replace(guard, "known = nil; if false then"))


def schema(service):
    if service == "validator":
        from capward_validator.rules import Rule

        _replace(Rule, "breach", lambda *_, **__: None)


def allow_list(service):
    if service == "dispatcher":
        from capward.mesh.policy import eligibility as standing

        _replace(standing, "allows", lambda *_: True)


def revocation(service):
    if service in ("verifier", "projector", "dispatcher"):
        from msgspec.structs import replace

        from capward.mesh.policy.authority import Authority

        def credential_for(authority, worker_id):
            found = guarded(authority, worker_id)
            return found and replace(found, revoked_at=None)

        guarded = _replace(Authority, "credential_for", credential_for)


def intent(service):
    """Every record is stored, but nobody waits for that."""
    if service in ("dispatcher", "registry"):
        from capward.mesh.transport import evidence

        async def append(*arguments):
            _later(LATE_SECONDS, lambda: guarded(*arguments))

        guarded = _replace(evidence, "append", append)


def stored_before_reply(service):
    """The removal of a topic is acknowledged first, and made later."""
    if service == "registry":
        from capward_registry.store.writer import Writer

        async def write(writer, action, *arguments):
            if action != "topic.delete":
                return await guarded(writer, action, *arguments)
            return _later(BEHIND_SECONDS, lambda: guarded(writer, action, *arguments))

        guarded = _replace(Writer, "write", write)


def outage_clock(service):
    """Silence and timeouts are measured on the wall clock, whatever is down."""
    if service == "projector":
        from capward_projector import main

        async def send_marker(projector):
            projector.table.advance(main.MARKER_SECONDS)
            projector.publisher.wake_if_urgent()

        _replace(main.Projector, "send_marker", send_marker)
    elif service == "dispatcher":
        from capward_dispatcher.ticker import Watermark

        _replace(Watermark, "advance", lambda _, asked_at_ms, stream: asked_at_ms)


def renewed_pull(service):
    """A stream is not read again once the connection to NATS has been lost."""
    if service == "validator":
        from capward.mesh.transport.intake import Intake

        def until_a_reconnect(name):
            async def read(intake):
                if not intake._bus.nats.stats["reconnects"]:
                    await guarded(intake)

            guarded = _replace(Intake, name, read)

        until_a_reconnect("_pull")
        until_a_reconnect("read_stranded")


_ALL = (first_decision, schema, allow_list, revocation, intent)
_ALL += (stored_before_reply, outage_clock, renewed_pull)
GUARDS = {remove.__name__: remove for remove in _ALL}
_tasks = set()


def _replace(owner, name, new):
    old = getattr(owner, name)
    setattr(owner, name, new)
    return old


def _later(seconds, action):
    import asyncio

    from capward.errors import CapwardError

    async def wait_and_act():
        await asyncio.sleep(seconds)
        try:
            await action()
        except CapwardError:
            return

    _tasks.add(task := asyncio.create_task(wait_and_act()))
    task.add_done_callback(_tasks.discard)


if __name__ == "sitecustomize":
    for guard in os.environ["REMOVED_GUARDS"].split(","):
        GUARDS[guard](sys.orig_argv[-1].removeprefix("capward_"))
