"""Our messages against the CAP SDK's, loaded in one process."""

from cap.pb.cordum.agent.v1 import buspacket_pb2

from capward.wire import packet_pb2

OUR_FIELD = "BusPacket.mesh"


def shape(message, found):
    """Every field and enum value that the message can hold, by name."""
    for field in message.fields:
        name = f"{message.full_name.removeprefix(message.file.package + '.')}.{field.name}"
        if name in found:
            continue
        kind, oneof = field.message_type or field.enum_type, field.containing_oneof
        found[name] = (
            field.number,
            field.type,
            field.is_repeated,
            field.has_presence,
            kind and kind.name,
            oneof and oneof.name,
        )
        if field.enum_type:
            found[kind.name] = {value.name: value.number for value in kind.values}
        elif field.message_type and name != OUR_FIELD:
            shape(kind, found)
    return found


def test_our_packet_is_the_sdks_plus_one_field():
    ours = shape(packet_pb2.BusPacket.DESCRIPTOR, {})
    theirs = shape(buspacket_pb2.BusPacket.DESCRIPTOR, {})
    assert ours.pop(OUR_FIELD)[0] == 100
    assert {"JobRequest.context_ptr", "Heartbeat.auth_token", "JobStatus"} <= theirs.keys()
    assert ours == theirs


def test_the_sdk_passes_over_our_field():
    packet = packet_pb2.BusPacket(trace_id="t", job_request={"job_id": "j"})
    packet.mesh.call.name = "Anything"
    read = buspacket_pb2.BusPacket.FromString(packet.SerializeToString())
    assert (read.WhichOneof("payload"), read.job_request.job_id) == ("job_request", "j")
