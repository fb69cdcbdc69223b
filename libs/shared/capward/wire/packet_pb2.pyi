import datetime

from capward.wire import cap_pb2 as _cap_pb2
from capward.wire import mesh_pb2 as _mesh_pb2
from google.protobuf import timestamp_pb2 as _timestamp_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class BusPacket(_message.Message):
    __slots__ = ("trace_id", "sender_id", "created_at", "protocol_version", "signature_metadata", "identity", "job_request", "job_result", "heartbeat", "alert", "job_progress", "job_cancel", "handshake", "worker_handshake_challenge_request", "worker_handshake_challenge", "worker_handshake_authenticate", "worker_handshake_result", "signature", "auth_token", "mesh")
    TRACE_ID_FIELD_NUMBER: _ClassVar[int]
    SENDER_ID_FIELD_NUMBER: _ClassVar[int]
    CREATED_AT_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_METADATA_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    JOB_REQUEST_FIELD_NUMBER: _ClassVar[int]
    JOB_RESULT_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    ALERT_FIELD_NUMBER: _ClassVar[int]
    JOB_PROGRESS_FIELD_NUMBER: _ClassVar[int]
    JOB_CANCEL_FIELD_NUMBER: _ClassVar[int]
    HANDSHAKE_FIELD_NUMBER: _ClassVar[int]
    WORKER_HANDSHAKE_CHALLENGE_REQUEST_FIELD_NUMBER: _ClassVar[int]
    WORKER_HANDSHAKE_CHALLENGE_FIELD_NUMBER: _ClassVar[int]
    WORKER_HANDSHAKE_AUTHENTICATE_FIELD_NUMBER: _ClassVar[int]
    WORKER_HANDSHAKE_RESULT_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    AUTH_TOKEN_FIELD_NUMBER: _ClassVar[int]
    MESH_FIELD_NUMBER: _ClassVar[int]
    trace_id: str
    sender_id: str
    created_at: _timestamp_pb2.Timestamp
    protocol_version: int
    signature_metadata: _cap_pb2.SignatureMetadata
    identity: _cap_pb2.IdentityBinding
    job_request: _cap_pb2.JobRequest
    job_result: _cap_pb2.JobResult
    heartbeat: _cap_pb2.Heartbeat
    alert: _cap_pb2.SystemAlert
    job_progress: _cap_pb2.JobProgress
    job_cancel: _cap_pb2.JobCancel
    handshake: _cap_pb2.Handshake
    worker_handshake_challenge_request: _cap_pb2.WorkerHandshakeChallengeRequest
    worker_handshake_challenge: _cap_pb2.WorkerHandshakeChallenge
    worker_handshake_authenticate: _cap_pb2.WorkerHandshakeAuthenticate
    worker_handshake_result: _cap_pb2.WorkerHandshakeResult
    signature: bytes
    auth_token: str
    mesh: _mesh_pb2.Mesh
    def __init__(self, trace_id: _Optional[str] = ..., sender_id: _Optional[str] = ..., created_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., protocol_version: _Optional[int] = ..., signature_metadata: _Optional[_Union[_cap_pb2.SignatureMetadata, _Mapping]] = ..., identity: _Optional[_Union[_cap_pb2.IdentityBinding, _Mapping]] = ..., job_request: _Optional[_Union[_cap_pb2.JobRequest, _Mapping]] = ..., job_result: _Optional[_Union[_cap_pb2.JobResult, _Mapping]] = ..., heartbeat: _Optional[_Union[_cap_pb2.Heartbeat, _Mapping]] = ..., alert: _Optional[_Union[_cap_pb2.SystemAlert, _Mapping]] = ..., job_progress: _Optional[_Union[_cap_pb2.JobProgress, _Mapping]] = ..., job_cancel: _Optional[_Union[_cap_pb2.JobCancel, _Mapping]] = ..., handshake: _Optional[_Union[_cap_pb2.Handshake, _Mapping]] = ..., worker_handshake_challenge_request: _Optional[_Union[_cap_pb2.WorkerHandshakeChallengeRequest, _Mapping]] = ..., worker_handshake_challenge: _Optional[_Union[_cap_pb2.WorkerHandshakeChallenge, _Mapping]] = ..., worker_handshake_authenticate: _Optional[_Union[_cap_pb2.WorkerHandshakeAuthenticate, _Mapping]] = ..., worker_handshake_result: _Optional[_Union[_cap_pb2.WorkerHandshakeResult, _Mapping]] = ..., signature: _Optional[bytes] = ..., auth_token: _Optional[str] = ..., mesh: _Optional[_Union[_mesh_pb2.Mesh, _Mapping]] = ...) -> None: ...
