"""The messages of package `istio.workload.zds`. Each is one packet."""

from dataclasses import dataclass
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from cni_agent._base.errors import AgentError, quote

MAX_PACKET_BYTES = 1024
"""In both directions. ztunnel ends the connection over a larger one."""

_VERSION = 1
_PACKAGE = "istio.workload.zds"
_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {"string": _Field.TYPE_STRING, "enum": _Field.TYPE_INT32}  # an open enum is an int32 on the wire
_SCHEMA: dict[str, dict[int, tuple[str, str]]] = {
    "ZdsHello": {1: ("version", "enum")},
    "WorkloadInfo": {1: ("name", "string"), 2: ("namespace", "string"), 3: ("service_account", "string")},
    "AddWorkload": {1: ("uid", "string"), 2: ("workload_info", "WorkloadInfo")},
    "KeepWorkload": {1: ("uid", "string")},
    "DelWorkload": {2: ("uid", "string")},
    "SnapshotSent": {},
    "Ack": {1: ("error", "string")},
    "WorkloadRequest": {
        1: ("add", "AddWorkload"),
        2: ("del", "DelWorkload"),
        3: ("snapshot_sent", "SnapshotSent"),
        5: ("keep", "KeepWorkload"),
    },
    "WorkloadResponse": {1: ("ack", "Ack")},
}


@dataclass(frozen=True, slots=True)
class Workload:
    uid: str
    name: str
    namespace: str
    service_account: str


class PeerFault(Exception):
    """Why a connection cannot go on, as a clause about the ztunnel at its other end."""


def _classes(*names: str) -> list[Any]:
    file = descriptor_pb2.FileDescriptorProto(name="zds.proto", package=_PACKAGE, syntax="proto3")
    for message, fields in _SCHEMA.items():
        shape = file.message_type.add(name=message)
        for number, (name, kind) in fields.items():
            field = shape.field.add(name=name, number=number, label=_Field.LABEL_OPTIONAL)
            if kind in _SCALARS:
                field.type = _SCALARS[kind]
            else:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{_PACKAGE}.{kind}"
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{_PACKAGE}.{name}")) for name in names]


_Hello, _Request, _Response = _classes("ZdsHello", "WorkloadRequest", "WorkloadResponse")


def _request(kind: str, **fields: object) -> bytes:
    return bytes(_Request(**{kind: fields}).SerializeToString())


SNAPSHOT_SENT = _request("snapshot_sent")


def add(workload: Workload) -> bytes:
    """Raises AgentError for a pod that ztunnel could not read, which would cost every pod the connection."""
    info = {"name": workload.name, "namespace": workload.namespace, "service_account": workload.service_account}
    try:
        packet = _request("add", uid=workload.uid, workload_info=info)
    except ValueError:
        raise AgentError(f"the names of pod {quote(workload.name)} are not valid Unicode") from None
    if len(packet) > MAX_PACKET_BYTES:
        raise AgentError(f"the names of pod {quote(workload.name)} exceed ztunnel's {MAX_PACKET_BYTES} bytes")
    return packet


def keep(uid: str) -> bytes:
    return _request("keep", uid=uid)


def delete(uid: str) -> bytes:
    return _request("del", uid=uid)


def check_hello(packet: bytes) -> None:
    version = _parse(_Hello, packet, "a hello").version
    if version != _VERSION:
        raise PeerFault(f"its hello names ZDS version {version}, and this agent speaks version {_VERSION}")


def read_ack(packet: bytes) -> str:
    """ztunnel's error text, which is empty on success."""
    response = _parse(_Response, packet, "an acknowledgement")
    if not response.HasField("ack"):
        raise _unreadable(packet, "an acknowledgement")
    return str(response.ack.error)


def _parse(shape: Any, packet: bytes, expected: str) -> Any:
    try:
        return shape.FromString(packet)
    except (DecodeError, UnicodeDecodeError):
        raise _unreadable(packet, expected) from None


def _unreadable(packet: bytes, expected: str) -> PeerFault:
    return PeerFault(f"it sent something other than {expected}, beginning {packet[:16].hex(' ')}")
