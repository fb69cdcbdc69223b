"""From observing to full enforcement, and the reasons why work does not flow."""

import asyncio
import signal

import pytest

from capward.mesh.api.evidence import Tally
from capward.mesh.policy.authority import Authority, Change
from capward_registry.rules.rollout import topic_findings
from tests.support.actors import unique
from tests.support.mesh import eventually

NUMBER = {"type": "object", "required": ["n"]}


async def test_a_fleet_reaches_full_enforcement_with_nothing_broken(scene, mesh, cli):
    def broken(*args):
        found = mesh.http.get("/rollout", params=dict(args)).json()["findings"]
        return {(each["kind"], each["subject"]) for each in found if each["breaks"]}

    hello, typo = {"ready_topics": [scene.topic]}, f"{scene.topic}.typo"
    scene.put_topic(input_schema_id=scene.put_schema(NUMBER))
    other = scene.put_topic(name=f"{scene.topic}.other")
    good = await scene.worker("good", scene.credential("good"), hello)
    legacy = await scene.worker("legacy", hello=hello)
    inner = await scene.worker("inner", hello=hello, auth_token=scene.credential("inner"))
    astray = await scene.worker("astray", scene.credential("astray"), hello, pool="elsewhere")
    greedy = await scene.worker("greedy", scene.credential("greedy"), {"ready_topics": [other]})
    mute = await scene.worker("mute", scene.credential("mute", allowed_topics=["job.>"]))
    for _ in range(3):
        failing = await scene.stored({"m": 1})
    await scene.stored(topic=typo)
    by_attestation = {("token_only_in_heartbeats", "inner"), ("pool_not_allowed", "astray")}
    by_attestation |= {("topic_not_allowed", "greedy"), ("unregistered_topic", typo)}
    stranger = {("unattested_worker", "legacy")}
    by_strictness = {("no_ready_topics", "mute"), ("failing_payloads", scene.topic)}
    assert broken() == by_attestation | stranger | by_strictness
    assert broken(("phase", 2)) == by_attestation | stranger
    assert broken(("phase", 2), ("grandfather", True)) == by_attestation
    printed = cli("rollout", "check", code=1)
    for said in (
        "(3 times",
        f"capward job show {failing}",
        f"note: no_schema: {other}",
        "with_token",
    ):
        assert said in printed
    assert "would break: pool_not_allowed: astray" in cli("rollout", "advance", code=1)
    assert mesh.http.get("/rollout").json()["phase"] == 1

    inner.token = inner.beat.pop("auth_token")
    await inner.handshake(**hello)
    await greedy.handshake(**hello)
    astray.beat["pool"] = scene.pool
    scene.put_topic(name=typo, pool="nobody")
    await eventually(lambda: not broken(("phase", 2), ("grandfather", True)))
    second = cli("rollout", "advance", "--grandfather", "--json")
    assert (second["phase"], second["flags"]["grandfathered"]) == (2, ["legacy"])
    await scene.worker("newcomer", wait=False)
    await eventually(lambda: scene.seen("newcomer", refused=True))
    assert broken() == stranger | by_strictness

    legacy.token = scene.credential("legacy")
    await legacy.handshake(**hello)
    await mute.handshake(**hello)
    cli("topic", "add", scene.topic, "--schema-mode", "warn")
    await eventually(lambda: not broken())
    assert "Nothing would break" in cli("rollout", "check")
    strict = {"schema_enforcement": "enforce", "worker_attestation": "enforce"}
    strict |= {"worker_readiness_required": True}
    cli("rollout", "advance")
    assert cli("flags", "show", "--json") == strict
    for worker in (good, legacy, inner, astray, greedy, mute):
        assert scene.topic in scene.seen(worker.id)["topics"]
    assert scene.job(await scene.stored({"m": 1}))["state"] != "DENIED"
    cli("topic", "add", scene.topic, "--schema-mode", "inherit")
    assert scene.job(await scene.stored({"m": 1}))["state"] == "DENIED"

    for name in ("projector", "evidence"):
        mesh.kill(name, signal.SIGSTOP)
    try:
        assert cli("rollout", "back", "--json")["flags"] == second["flags"]
        assert [cli("rollout", "back", "--json")["phase"] for _ in range(2)] == [1, 1]
    finally:
        for name in ("projector", "evidence"):
            mesh.kill(name, signal.SIGCONT)
    await asyncio.to_thread(mesh.wait_healthy)
    assert cli("rollout", "advance", "--phase", 3, "--force", "--json")["safe"] is False
    assert cli("flags", "show", "--json") == strict
    assert "rollout.force" in {r["detail"]["action"] for r in scene.evidence(kind="registry")}


async def test_payloads_that_nobody_has_checked_are_not_called_safe(scene, mesh):
    scene.put_topic(input_schema_id=scene.put_schema(NUMBER))
    scene.flags(schema_enforcement="off")
    found = mesh.http.get("/rollout").json()["findings"]
    assert [f["kind"] for f in found if f["subject"] == scene.topic and f["breaks"]] == [
        "payloads_unchecked"
    ]


async def test_explain_gives_every_reason_for_each_worker(scene, cli):
    def codes(parts):
        return {
            p["name"]: [reason["code"] for reason in p["reasons"]]
            for p in parts
            if p["name"] in names
        }

    scene.flags(worker_attestation="enforce", worker_readiness_required=True)
    names = busy, hopeless, stranger = [unique(kind) for kind in ("busy", "hopeless", "stranger")]
    worker = await scene.worker(busy, scene.credential(busy), {}, capabilities=["gpu"])
    await scene.worker(hopeless, scene.credential(hopeless, allowed_topics=["job.x"]))
    await scene.worker(stranger, wait=False, pool="elsewhere", capabilities=["gpu"])
    await eventually(lambda: scene.seen(stranger, refused=True))
    running = await scene.submit()
    job = await worker.take()
    waiting = await scene.stored(meta={"requires": ["gpu"]})
    found = cli("explain", "job", waiting, "--json")
    assert [reason["code"] for reason in found["reasons"]] == ["workers_busy"]
    assert codes(found["workers"]) == {
        busy: ["workers_busy"],
        hopeless: ["not_ready", "topic_not_allowed", "requires_unmet"],
        stranger: ["unknown_worker", "not_ready", "wrong_pool"],
    }
    assert f"is with {busy}" in cli("explain", "job", running)
    printed = cli("explain", "worker", hopeless)
    assert "not_ready" in printed
    assert f"topic {scene.topic}:\n  topic_not_allowed" in printed
    await worker.finish(job)
    await worker.work()
    await scene.outcome(waiting)
    assert codes(cli("explain", "topic", scene.topic, "--json")["workers"])[busy] == []
    assert "unknown_topic" in cli("explain", "topic", "job.never")
    cli("explain", "job", "never", code=1)


async def test_a_dry_run_judges_and_leaves_no_trace(scene, mesh, cli):
    scene.put_topic(input_schema_id=scene.put_schema(NUMBER))
    assert "enforce would reject" in cli("job", "submit", scene.topic, "{}", "--dry-run")
    scene.flags(schema_enforcement="enforce")
    assert cli("job", "submit", scene.topic, '{"n": 1}', "--dry-run", "--json")["admitted"]
    refused = cli("job", "submit", scene.topic, "{}", "--dry-run", "--json", code=1)
    assert [violation["rule"] for violation in refused["violations"]] == ["required"]
    assert scene.evidence(topic=scene.topic, kind="job") == []
    assert mesh.http.get("/jobs", params={"topic": scene.topic}).json()["items"] == []


@pytest.mark.parametrize(("job_id", "shown"), [("a-1", "a-1"), ("$(reboot)", "ID"), ("--x", "ID")])
def test_a_suggested_command_never_holds_a_submitters_code(job_id, shown):
    topic = {"pool": "default", "input_schema_id": "s"}
    authority = Authority(
        [Change("topics", "job.a", topic), Change("schemas", "s", {"digest": "d"})]
    )
    tally = Tally("job.admitted", "schema_validation_failed", "job.a", "d", 1, "", job_id, "bus:x")
    (finding,) = topic_findings(authority, authority, [tally])
    assert f"`capward job show {shown}`" in finding.fix
