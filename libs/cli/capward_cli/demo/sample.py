"""The schemas, topics, workers and traffic of `capward demo --stay`."""

from typing import Any, Final, NamedTuple

SCAN: Final = "job.ocr.scan"
RESIZE: Final = "job.image.resize"
THUMBNAIL: Final = "job.image.thumbnail"
MAIL: Final = "job.mail.send"
TRAIN: Final = "job.model.train"
PAYROLL: Final = "job.payroll.run"
EXPORT: Final = "job.report.export"
FAX: Final = "job.fax.send"
REVOKED: Final = "mail-old"
TENANTS: Final = ("acme", "globex", "initech")


def _object(example: dict[str, Any], **properties: Any) -> dict[str, Any]:
    shape = {"type": "object", "required": list(example), "properties": properties}
    return shape | {"examples": [example]}


_SCAN: Final = {"document": "invoices/0412.pdf", "pages": [1, 2], "language": "en"}
_IMAGE: Final = {"image": "uploads/cover.png", "width": 640}
_MAIL: Final = {"to": "ops@example.com", "subject": "Your report is ready"}
_TEXT: Final = {"type": "string"}

SCHEMAS: Final = {
    "ocr/Scan": _object(
        _SCAN,
        document=_TEXT,
        pages={"type": "array", "items": {"type": "integer", "minimum": 1}},
        language={"enum": ["en", "de", "fr"]},
    ),
    "image/Resize": _object(_IMAGE, image=_TEXT, width={"type": "integer", "maximum": 4096}),
    "mail/Message": _object(_MAIL, to={"type": "string", "pattern": "@"}, subject=_TEXT),
    "common/Done": _object({"ok": True}, ok={"type": "boolean"}),
}
POLICIES: Final = [
    {"name": name, "accepted_sources": ["mock"], "max_age_seconds": 60, **rules}
    for name, rules in {
        "eu-only": {"node": ["node.region == 'eu'"]},
        "large-gpu": {"device": ["device.memory_gb >= 40"]},
    }.items()
]
NODES: Final[dict[str, tuple[dict[str, Any], list[dict[str, Any]]]]] = {
    "gpu-ams-1": ({"region": "eu"}, [{"id": "0", "memory_gb": 80}, {"id": "1", "memory_gb": 80}]),
    "gpu-iad-1": ({"region": "us"}, [{"id": "0", "memory_gb": 24}]),
    "cpu-fra-1": ({"region": "eu"}, []),
}
TOPICS: Final = [
    {"name": name, "pool": pool, "input_schema_id": schema, **more}
    for name, pool, schema, more in (
        (SCAN, "ocr", "ocr/Scan", {"output_schema_id": "common/Done"}),
        (RESIZE, "images", "image/Resize", {}),
        (THUMBNAIL, "images", "image/Resize", {"status": "deprecated"}),
        (MAIL, "mail", "mail/Message", {}),
        (TRAIN, "gpu", None, {"placement_policy": "large-gpu"}),
        (PAYROLL, "finance", None, {}),
        (EXPORT, "reports", None, {}),
        (FAX, "mail", None, {"status": "disabled"}),
    )
]
CREDENTIALS: Final[list[dict[str, Any]]] = [
    {"worker_id": name, "allowed_pools": [pool], "allowed_topics": [topics], **more}
    for name, pool, topics, more in (
        ("ocr-*", "ocr", SCAN, {}),
        ("images-*", "images", "job.image.*", {}),
        ("mail-*", "mail", MAIL, {}),
        ("trainer-1", "gpu", TRAIN, {"node": "gpu-ams-1"}),
        ("payroll-1", "finance", PAYROLL, {}),
    )
]


class WorkerSpec(NamedTuple):
    id: str
    credential: str  # whose token it sends
    pool: str
    topics: tuple[str, ...]
    slots: int = 4
    login: str = ""  # with this, it uses the token only to log in under that id


WORKERS: Final = (
    *(WorkerSpec(f"ocr-{number}", "ocr-*", "ocr", (SCAN,)) for number in range(1, 5)),
    *(
        WorkerSpec(f"images-{number}", "images-*", "images", (RESIZE, THUMBNAIL))
        for number in (1, 2, 3)
    ),
    *(WorkerSpec(f"mail-{number}", "mail-*", "mail", (MAIL,), 8) for number in (1, 2)),
    WorkerSpec("trainer-1", "trainer-1", "gpu", (TRAIN,), 2),
    WorkerSpec("payroll-1", "payroll-1", "finance", (PAYROLL,), 2),
    WorkerSpec("ocr-legacy", "ocr-*", "ocr", (SCAN,), login="ocr-1"),  # its packets have no token
    WorkerSpec("images-9", "images-*", "finance", (PAYROLL,)),  # its pool is not allowed
    WorkerSpec(REVOKED, "mail-*", "mail", (MAIL,)),
)
SECONDS: Final = {SCAN: 0.35, RESIZE: 0.06, THUMBNAIL: 0.03, TRAIN: 8.0, PAYROLL: 1.5}  # typical
# The topic, jobs a second, and the payload.
TRAFFIC: Final = (
    (SCAN, 10, _SCAN),
    (RESIZE, 12, _IMAGE),
    (MAIL, 6, _MAIL),
    (THUMBNAIL, 1, _IMAGE),
    (TRAIN, 0.15, {"dataset": "receipts", "epochs": 3}),
    (PAYROLL, 0.3, {"month": "2026-05"}),
    (EXPORT, 0.1, {"format": "csv"}),
    (SCAN, 0.2, _SCAN | {"pages": [1, 0, "3"], "language": "english"}),
    (MAIL, 0.7, _MAIL | {"to": "ops.example.com"}),
    (FAX, 0.3, {"number": "0000"}),
    ("job.image.rezise", 0.4, _IMAGE),
)
