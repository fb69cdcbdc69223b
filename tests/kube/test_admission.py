"""The webhook's rules, without a cluster."""

from collections import Counter

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from capward.errors import UnavailableError
from capward_cli.demo.protected_cluster import pod
from capward_kube.admission import Pod, Review, Webhook, refusals_of_new_pod

BINDER = "system:serviceaccount:capward:capward-kube"
ON_A_CONTAINER = {
    "privileged": {"securityContext": {"privileged": True}},
    "SYS_ADMIN": {"securityContext": {"capabilities": {"add": ["CHOWN", "SYS_ADMIN"]}}},
    "ALL": {"securityContext": {"capabilities": {"add": ["ALL"]}}},
    "/proc": {"securityContext": {"procMount": "Unmasked"}},
    "hostProcess": {"securityContext": {"windowsOptions": {"hostProcess": True}}},
    "hostPort": {"ports": [{"containerPort": 80}, {"containerPort": 81, "hostPort": 81}]},
}
ON_THE_POD = {
    "spec.schedulerName": {"schedulerName": "default-scheduler"},
    "spec.nodeName": {"nodeName": "a"},
    "hostNetwork": {"hostNetwork": True},
    "hostPID": {"hostPID": True},
    "hostIPC": {"hostIPC": True},
    "hostPath": {"volumes": [{"name": "a", "emptyDir": {}}, {"name": "b", "hostPath": {}}]},
    "hostProcess": {"securityContext": {"windowsOptions": {"hostProcess": True}}},
}


async def policy_of(namespace):
    if namespace == "unreadable":
        raise UnavailableError("no answer")
    return {"team": "strict"}.get(namespace, "")


async def admit(body, route="CREATE pods", user="tenant", namespace="team"):
    operation, _, resource = route.partition(" ")
    resource, _, part = resource.partition("/")
    request = {"uid": "7", "operation": operation, "resource": {"resource": resource}}
    request |= {"subResource": part, "userInfo": {"username": user}, "namespace": namespace}
    text = msgspec.json.encode({"request": request | {"object": body}})
    answer = await Webhook(BINDER, policy_of, Counter()).admit(
        msgspec.json.decode(text, type=Review)
    )
    response = answer["response"]
    assert (response["uid"], response["allowed"]) == ("7", "status" not in response)
    return response.get("status", {}).get("message", "")


async def test_an_ordinary_pod_is_admitted():
    usual = {"privileged": False, "capabilities": {"add": ["NET_BIND_SERVICE"], "drop": ["ALL"]}}
    container = {"name": "a", "securityContext": usual, "ports": [{"containerPort": 80}]}
    assert await admit(pod("a", containers=[container], hostNetwork=False)) == ""


@pytest.mark.parametrize("kind", ["containers", "initContainers", "ephemeralContainers"])
@pytest.mark.parametrize("fault", ON_A_CONTAINER)
async def test_no_kind_of_container_reaches_the_host(kind, fault):
    body = pod("a", **{kind: [{"name": "fine"}, {"name": "bad"} | ON_A_CONTAINER[fault]]})
    for route in ("CREATE pods", "UPDATE pods/ephemeralcontainers"):
        told = await admit(body, route)
        assert told.startswith("HOST_ACCESS: the container 'bad'")
        assert fault in told
        assert ";" not in told


@settings(derandomize=True, database=None, deadline=None)
@given(st.sets(st.sampled_from(list(ON_THE_POD))))
def test_every_fault_is_told_and_no_other(chosen):
    spec = {name: value for each in chosen for name, value in ON_THE_POD[each].items()}
    faults = list(refusals_of_new_pod(msgspec.convert(pod("a", **spec), Pod), "team", "strict"))
    assert len(faults) == len(chosen)
    assert {name for name in ON_THE_POD if name in str(faults)} == chosen


@pytest.mark.parametrize("place", ["labels", "annotations"])
async def test_a_pod_may_repeat_its_policy_but_not_name_another(place):
    def naming(policy):
        return pod("a") | {"metadata": {place: {"capward/policy": policy}}}

    assert await admit(naming("strict")) == ""
    for other in ("weak", ""):
        assert (await admit(naming(other))).startswith("POLICY_OVERRIDE")


@pytest.mark.parametrize("namespace", ["unlabelled", "unreadable"])
async def test_a_pod_whose_tenant_is_not_known_is_refused(namespace):
    assert (await admit(pod("a"), namespace=namespace)).startswith("TENANT_UNRESOLVED")


@pytest.mark.parametrize("route", ["CREATE pods/binding", "CREATE bindings"])
async def test_only_the_extender_binds(route):
    assert await admit({}, route, BINDER) == ""
    for user in ("", "admin", "system:kube-scheduler", BINDER + "-2"):
        assert (await admit({}, route, user)).startswith("DIRECT_BINDING")


@pytest.mark.parametrize(
    ("body", "route"),
    [(None, "CREATE pods"), (pod("a", hostPID="yes"), "CREATE pods"), (pod("a"), "CREATE nodes")],
)
async def test_what_is_not_understood_is_refused(body, route):
    assert (await admit(body, route)).startswith("UNEXPECTED_REQUEST")


async def test_a_long_list_of_faults_is_cut():
    told = await admit(pod("a", volumes=[{"name": "\x1b", "hostPath": {}}] * 500))
    assert told.endswith("and 480 more")
    assert told.isprintable()
