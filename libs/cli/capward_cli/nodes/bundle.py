"""The host as one `.pyz` file."""

import io
import zipfile
from importlib.resources import files


def build() -> bytes:
    """The same bytes from the same release, so that a node's copy can be checked by digest."""
    sources = {
        f"capward_host/{source.name}": source.read_bytes()
        for source in files("capward_host").iterdir()
        if source.name.endswith((".py", ".json"))
    }
    sources["__main__.py"] = sources["capward_host/__main__.py"]
    out = io.BytesIO()
    out.write(b"#!/usr/bin/env python3\n")
    with zipfile.ZipFile(out, "w") as archive:
        for name in sorted(sources):
            archive.writestr(zipfile.ZipInfo(name), sources[name])  # stored: zlib is optional
    return out.getvalue()
