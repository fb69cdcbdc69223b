"""The service between a real mesh, kube-apiserver and kube-scheduler, with its shipped rights."""

import json
import secrets
import ssl
from contextlib import contextmanager

import httpx
import pytest

from capward.errors import RefusedError
from capward.mesh.kubernetes import kubeconfig
from capward_cli.api import Api
from capward_cli.demo.control_plane import MERGE, ControlPlane, accepted
from capward_cli.demo.kubernetes import POLICY, MockCollectors
from capward_cli.demo.protected_cluster import ProtectedCluster, pod, pods
from capward_cli.local import certificates, programs
from capward_cli.local.ports import LOOPBACK, free_port
from capward_cli.local.temporary import own_environment
from capward_kube import manifests
from capward_kube.cluster import Cluster
from tests.operations.scraping import Scrape
from tests.support.mesh import until

pytestmark = pytest.mark.kubernetes

WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
GOOD, BAD = ("eu", ("on",)), ("us", ("on",))


@pytest.fixture(scope="module")
def cluster(mesh, tmp_path_factory):
    logins = mesh.connection
    with (
        Api(logins.api_url, logins.api_key) as api,
        ControlPlane(tmp_path_factory.mktemp("kubernetes")) as plane,
    ):
        api.post("/placement/policies", POLICY)
        api.post("/placement/policies", POLICY | {"name": "weak", "node": []})
        api.put("/placement/settings", {"profile": "lab-simulated", "mode": "observe"})
        key = api.post("/keys", {"name": "kube", "role": "placer"})["key"]
        protected = ProtectedCluster(plane.start(), logins.api_url, key)
        protected.api, protected.report = api, MockCollectors(logins, api).report
        protected.start_kube()
        protected.start_scheduler()
        yield protected


class Team:
    """A protected namespace whose Pods select only its own Nodes."""

    def __init__(self, cluster):
        self.cluster, self.admin = cluster, cluster.plane.http
        self.name = f"t{secrets.token_hex(4)}"
        self.pods = pods(self.name)
        cluster.add_namespace(self.name, POLICY["name"])

    def node(self, name, evidence=None):
        node = self.cluster.add_node(f"{self.name}-{name}", team=self.name)
        if evidence:
            self.cluster.report(node, *evidence)
        return node

    def submit(self, name, **spec):
        body = pod(name, nodeSelector={"team": self.name}, **spec)
        return accepted(self.cluster.tenant.post(self.pods, json=body))

    def waits(self, name, code):
        return self.cluster.wait_until_unbound(self.name, name, code)

    def place(self, name):
        return self.cluster.wait_until_bound(self.name, name)["spec"]["nodeName"].partition("-")[2]

    def set_policy(self, policy):
        change = {"metadata": {"labels": {"capward/policy": policy}}}
        accepted(self.admin.patch(f"/api/v1/namespaces/{self.name}", json=change, headers=MERGE))


@pytest.fixture
def team(cluster):
    return Team(cluster)


def caller(cluster, stem=None):
    """A client of the extender, by default with the scheduler's certificate."""
    context = ssl.create_default_context(cafile=cluster.certificates / "ca.pem")
    if stem != "":
        stem = stem or cluster.certificates / "scheduler"
        context.load_cert_chain(f"{stem}.pem", f"{stem}.key")
    return httpx.Client(base_url=cluster.extender_url, verify=context, trust_env=False, timeout=30)


@contextmanager
def outage(cluster):
    cluster.plane.end(cluster.kube)
    assert cluster.kube.process.returncode == 0
    try:
        yield
    finally:
        cluster.start_kube()


def test_a_pod_waits_for_evidence_and_its_binding_is_in_the_log(cluster, team):
    node = team.node("a")
    uid = team.submit("p")["metadata"]["uid"]
    team.waits("p", "EVIDENCE_MISSING")
    cluster.report(node, *BAD)
    assert "[lab-simulated] RULE_FAILED: node rule" in team.waits("p", "RULE_FAILED")
    cluster.report(node, *GOOD)
    marks = cluster.wait_until_bound(team.name, "p")["metadata"]["annotations"]

    assert "capward/retried-at" in marks

    def logged():
        found = cluster.api.get("/evidence", {"operation": marks["capward/operation"]})["items"]
        return found if len(found) == 2 else None

    outcome, intent = until(logged)
    assert (intent["kind"], outcome["detail"]) == ("placement.bind_intent", {"result": "bound"})
    assert intent["detail"]["pod"] == {"namespace": team.name, "name": "p", "uid": uid}
    assert intent["detail"]["evidence_digest"] == marks["capward/evidence-digest"]


def test_only_the_namespaces_label_chooses_the_policy(cluster, team):
    team.node("a", BAD)
    team.submit("p")
    weaker = {"metadata": {each: {"capward/policy": "weak"} for each in ("labels", "annotations")}}
    accepted(cluster.tenant.patch(f"{team.pods}/p", json=weaker, headers=MERGE))
    team.waits("p", "RULE_FAILED")
    team.set_policy("misspelt")
    assert "'misspelt'" in team.waits("p", "POLICY_UNKNOWN")
    team.set_policy("")
    team.waits("p", "TENANT_UNRESOLVED")
    assert "TENANT_UNRESOLVED" in cluster.tenant.post(team.pods, json=pod("q")).text
    team.set_policy("weak")
    assert team.place("p") == "a"


@pytest.mark.parametrize("code", ["NODE_UID_CHANGED", "INCARNATION_CHANGED"])
def test_a_node_that_changes_after_the_filter_is_not_bound(cluster, team, code):
    node = team.node("a", GOOD)
    held = team.submit("held", schedulingGates=[{"name": "test/hold"}])  # we are its scheduler
    call = {"PodName": "held", "PodNamespace": team.name, "PodUID": held["metadata"]["uid"]}
    with caller(cluster) as extender:
        asked = {"Pod": held, "Nodes": None, "NodeNames": [node.node]}
        until(lambda: extender.post("/filter", json=asked).json()["NodeNames"])
        path = f"/api/v1/nodes/{node.node}"
        if code == "NODE_UID_CHANGED":
            accepted(team.admin.delete(path))
            team.node("a")
        else:
            booted = {"status": {"nodeInfo": {"bootID": "boot-2"}}}
            accepted(team.admin.patch(f"{path}/status", json=booted, headers=MERGE))
        refusal = extender.post("/bind", json=call | {"Node": node.node}).json()["Error"]
        assert refusal.startswith(code)
        until(lambda: code in extender.post("/filter", json=asked).text)
    team.submit("p")
    team.waits("p", code)


def test_a_second_replica_binds_only_what_it_filtered_and_has_its_own_metrics(cluster, team):
    node = team.node("a", GOOD)
    unwanted = pod("held", nodeSelector={"team": "none"})  # so we are its scheduler
    held = accepted(cluster.tenant.post(team.pods, json=unwanted))
    asked = {"Pod": held, "NodeNames": [node.node]}
    call = {"PodName": "held", "PodNamespace": team.name, "PodUID": held["metadata"]["uid"]}
    call["Node"] = node.node
    ports = {}
    for name in ("WEBHOOK", "EXTENDER", "HEALTH"):
        ports[f"CAPWARD_{name}_PORT"] = free_port(list(ports.values()))
    webhook, extender, health = (f"{LOOPBACK}:{port}" for port in ports.values())
    environment = own_environment({**cluster.settings, **ports})
    second = cluster.plane.run("kube-2", programs.service_command("kube"), environment)
    try:
        with caller(cluster) as http:
            cluster.plane.wait("ready", lambda: http.get(f"http://{health}/readyz").is_success)
            assert http.get(f"http://{health}/healthz").is_success
            assert http.get(f"https://{webhook}/readyz").is_success
            until(lambda: http.post("/filter", json=asked).json()["NodeNames"])
            assert "NODE_NOT_FILTERED" in http.post(f"https://{extender}/bind", json=call).text
            assert http.post(f"https://{extender}/filter", json=asked).json()["NodeNames"]
            assert http.post(f"https://{extender}/bind", json=call).json() == {"Error": ""}
            assert http.post("/bind", json=call).json()["Error"]  # the first is too late
            found = Scrape(http.get(f"http://{health}/metrics"))
    finally:
        cluster.plane.end(second)
    assert team.place("held") == "a"
    assert found.sum("ready", service="kube") == 1
    events = {each.labels["kind"]: each.value for each in found.find("capward_events_total")}
    assert events == {"not_bound": 1, "filter_passed": 1, "bound": 1}


def test_preemption_evicts_only_from_a_node_that_is_allowed(cluster, team):
    cluster.plane.apply(
        [manifests.manifest("scheduling.k8s.io/v1", "PriorityClass", "high", value=9)]
    )
    cluster.add_namespace(plain := f"{team.name}-plain")
    whole = [{"name": "main", "image": "none", "resources": {"requests": {"cpu": "4"}}}]
    nodes = {name: team.node(name, BAD) for name in ("a", "b")}
    for name, node in nodes.items():
        cluster.plane.create(pods(plain), pod(name, nodeName=node.node, containers=whole))

    team.node("roomy", BAD)

    def evicted():
        listed = accepted(team.admin.get(pods(plain)))["items"]
        return [
            each["metadata"]["name"] for each in listed if "deletionTimestamp" in each["metadata"]
        ]

    urgent = pod("urgent", nodeSelector={"team": team.name}, containers=whole)
    urgent["spec"]["priorityClassName"] = "high"
    until(lambda: cluster.tenant.post(team.pods, json=urgent).is_success)
    assert "no candidate node for preemption" in team.waits("urgent", "RULE_FAILED")
    assert evicted() == []
    cluster.report(nodes["b"], *GOOD)
    assert until(evicted, 45) == ["b"]
    accepted(team.admin.delete(f"{pods(plain)}/b", params={"gracePeriodSeconds": 0}))

    def placed():  # the scheduler can miss a victim that goes while it is still preempting
        poke = {"metadata": {"annotations": {"poke": secrets.token_hex(4)}}}
        found = accepted(team.admin.patch(f"{team.pods}/urgent", json=poke, headers=MERGE))
        return found["spec"].get("nodeName")

    until(placed, 45)
    assert (team.place("urgent"), evicted()) == ("b", [])


def test_only_the_schedulers_certificate_reaches_the_extender(cluster, tmp_path):
    certificates.issue_client(tmp_path, "scheduler")  # from another CA
    for stem in ("", tmp_path / "scheduler", cluster.certificates / "server"):
        with caller(cluster, stem) as stranger, pytest.raises((httpx.TransportError, ssl.SSLError)):
            stranger.post("/bind", json={})
    with caller(cluster, "") as stranger:
        assert stranger.post(f"{cluster.webhook_url}/bind", json={}).status_code == 404
    with caller(cluster) as scheduler:
        for body in (b"{}", b"\xff", b"", b'{"a":' * 100_000):
            answer = scheduler.post("/bind", content=body)
            assert (answer.status_code, "not a request" in answer.text) == (400, True)


def test_each_account_has_no_more_rights_than_it_needs(cluster, team):
    team.submit("p", schedulingGates=[{"name": "test/hold"}])

    def acting_as(account):
        file = cluster.plane.folder / f"{account}.kubeconfig"
        return cluster.plane.client(json.loads(file.read_text())["users"][0]["user"]["token"])

    with acting_as(manifests.SCHEDULER) as scheduler:  # as if it ran without the extender
        binding = {"metadata": {"name": "p"}, "target": {"name": "any"}}
        assert "DIRECT_BINDING" in scheduler.post(f"{team.pods}/p/binding", json=binding).text
    with acting_as(manifests.KUBE) as own:
        assert own.get(team.pods).is_success
        for path in (pods("kube-system"), f"/api/v1/namespaces/{team.name}/secrets"):
            assert own.get(path).status_code == 403
    for path in ("/api/v1/namespaces/capward/secrets", WEBHOOKS, "/api/v1/nodes"):
        assert cluster.tenant.get(path).status_code == 403


def test_an_ordinary_namespace_is_not_guarded_and_not_served(cluster, team):
    team.node("a", GOOD)
    cluster.add_namespace(plain := f"{team.name}-plain")
    cluster.plane.create(pods(plain), pod("p", nodeSelector={"team": team.name}))
    cluster.wait_until_unbound(plain, "p", "TENANT_UNRESOLVED")
    cluster.add_namespace(plain, POLICY["name"])
    assert (
        cluster.wait_until_bound(plain, "p")["metadata"]["annotations"]["capward/policy"]
        == POLICY["name"]
    )


def test_an_outage_stops_only_protected_namespaces_and_has_two_ways_out(cluster, team):
    node, other = team.node("a"), Team(cluster)
    for name in ("p", "doomed"):
        team.submit(name)
        team.waits(name, "EVIDENCE_MISSING")

    def admits(who):
        return who.admin.post(who.pods, json=pod("q"), params={"dryRun": "All"}).is_success

    with outage(cluster):
        refused = cluster.tenant.post(team.pods, json=pod("q"))
        assert (refused.status_code, "failed calling webhook" in refused.text) == (500, True)
        cluster.add_namespace(f"{team.name}-plain")  # it returns once a Pod is admitted
        accepted(cluster.tenant.delete(f"{team.pods}/doomed"))
        other.set_policy(None)
        until(lambda: admits(other))
        assert not admits(team)
        accepted(team.admin.delete(f"{WEBHOOKS}/capward-kube"))
        until(lambda: admits(team))
        cluster.plane.apply(cluster.manifests)
        until(lambda: not admits(team))
        cluster.report(node, *GOOD)
    assert team.place("p") == "a"  # although the process that refused it is gone


def test_the_shipped_manifests_are_valid_and_their_pods_are_restricted(cluster, kube, tmp_path):
    options = ["--mesh-url", "https://mesh.example", "--mesh-ca", "--certificates", tmp_path / "t"]
    items = kube("render", *options, "--home", "strict", "--json").items
    items[0]["metadata"]["labels"]["pod-security.kubernetes.io/enforce"] = "restricted"
    cluster.plane.apply([items[0], *(each for each in items if "namespace" in each["metadata"])])
    items[-1]["metadata"]["name"] = "another"
    cluster.plane.create(WEBHOOKS, items[-1], dryRun="All", fieldValidation="Strict")
    for each in items:
        if each["kind"] == "Deployment":
            template = each["spec"]["template"]
            template["metadata"]["name"] = "a"
            assert cluster.plane.create(pods("strict"), template, dryRun="All")["kind"] == "Pod"


async def test_a_replaced_token_is_picked_up(cluster, tmp_path):
    config = json.loads(cluster.settings["CAPWARD_KUBECONFIG"].read_text())
    valid, config["users"][0]["user"] = config["users"][0]["user"]["token"], {"tokenFile": "token"}
    (tmp_path / "config").write_text(json.dumps(config))
    (tmp_path / "token").write_text("expired")
    own = Cluster(kubeconfig.load([tmp_path / "config"], "demo"))
    with pytest.raises(RefusedError, match="unauthenticated"):
        await own.username()
    (tmp_path / "token").write_text(valid)
    await own.renew_token()
    assert await own.username() == "system:serviceaccount:capward:capward-kube"
    await own.close()


def test_a_burst_finds_the_one_eligible_node_of_a_large_cluster(cluster, team):
    """Left to itself, the scheduler would show the extender only 100 of them."""
    for n in range(140):
        team.node(str(n), GOOD if n == 77 else None)
    team.submit("first")
    assert team.place("first") == "77"
    for n in range(20):
        team.submit(f"p{n}")
    assert {team.place(f"p{n}") for n in range(20)} == {"77"}
    events = accepted(team.admin.get(f"/api/v1/namespaces/{team.name}/events"))["items"]
    failed = [each for each in events if each["reason"] == "FailedScheduling"]
    assert {each["involvedObject"]["name"] for each in failed} <= {"first"}
    log = (cluster.plane.folder / "kube.log").read_text()
    assert cluster.settings["CAPWARD_API_KEY"] not in log
    assert '"error"' not in log
