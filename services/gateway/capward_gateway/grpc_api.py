"""The gRPC API: Cordum's two calls, with the same keys, checks and codes as over HTTP.

Any tenant's key may make them, so each confines itself to `call.tenant`.
"""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Final

import msgspec

from capward.mesh.api.dispatcher import ReadJob
from capward.mesh.base.errors import SetupError
from capward.mesh.protocol import payloads
from capward.mesh.runtime.service import DRAIN_SECONDS
from capward.wire import api_pb2
from capward_gateway import parsing
from capward_gateway.access import PUBLISHERS, READERS, Roles, require, tenant_for, tenant_header
from capward_gateway.calls import AuthenticatedCall, Call, Gateway
from capward_gateway.problems import problem_for
from capward_gateway.routes import jobs
from capward_gateway.submissions import JobBody

SERVICE: Final = "cordum.v1.CordumApi"
_CODES: Final = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    409: "ALREADY_EXISTS",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
    503: "UNAVAILABLE",
}


async def _submit(call: Call, request: api_pb2.SubmitJobRequest) -> api_pb2.SubmitJobResponse:
    fields: dict[str, Any] = {field.name: value for field, value in request.ListFields()}
    for name, plain in (("labels", dict), ("risk_tags", list), ("requires", list)):
        fields[name] = plain(getattr(request, name))
    if "priority" in fields:
        fields["priority"] = request.priority.lower()
    if text := fields.pop("payload_json", "").encode():
        payloads.parse_json(text)  # it is spliced in as it is, so it must be one JSON value
        fields["context" if request.prompt else "payload"] = msgspec.Raw(text)
    data = msgspec.json.encode(fields)
    job = jobs.checked(
        call,
        parsing.parse_body(data, JobBody),
        data,
        idempotency_key=call.headers.get("idempotency-key", ""),
    )
    (receipt,) = await jobs.submit(call, [job])
    accepted = jobs.accepted(receipt)
    return api_pb2.SubmitJobResponse(job_id=accepted.job_id, trace_id=accepted.trace_id)


async def _status(call: Call, request: api_pb2.GetJobStatusRequest) -> api_pb2.GetJobStatusResponse:
    job = await call.ask(ReadJob(jobs.known_id(request.job_id), call.tenant))
    return api_pb2.GetJobStatusResponse(job_id=job.id, status=job.state, result_ptr=job.result_ptr)


async def serve(gateway: Gateway) -> None:
    import grpc  # slow to import, and not needed without a port

    def method(roles: Roles, handler: Callable[[Call, Any], Awaitable[Any]], kind: Any) -> Any:
        async def handle(request: Any, context: Any) -> Any:
            headers = {name: v for name, v in context.invocation_metadata() if isinstance(v, str)}
            try:
                login = await gateway.authenticator.identify(headers)
                require(login.key, roles)
                tenant = tenant_for(login.key, tenant_header(headers))
                return await handler(AuthenticatedCall(gateway, *login, tenant, headers), request)
            except Exception as error:
                problem = problem_for(gateway.service, error)
            status = grpc.StatusCode[_CODES.get(problem.status, "INVALID_ARGUMENT")]
            faults = "".join(f"; {v.path} ({v.rule}): {v.message}" for v in problem.violations[:3])
            details = f"{problem.code}: {problem.error}{faults}"[:1500]
            return await context.abort(status, details, (("error-code", problem.code),))

        return grpc.unary_unary_rpc_method_handler(
            handle, kind.FromString, lambda reply: reply.SerializeToString()
        )

    methods = {
        "SubmitJob": method(PUBLISHERS, _submit, api_pb2.SubmitJobRequest),
        "GetJobStatus": method(READERS, _status, api_pb2.GetJobStatusRequest),
    }
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(SERVICE, methods)])
    settings = gateway.service.settings
    host, port = settings.http_host, settings.grpc_port
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    try:
        if settings.tls_cert:
            pair = Path(settings.tls_key).read_bytes(), Path(settings.tls_cert).read_bytes()
            server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        raise SetupError(f"the gateway cannot listen on CAPWARD_GRPC_PORT {port}") from None
    await server.start()
    gateway.service.cleanup.push_async_callback(server.stop, DRAIN_SECONDS)
