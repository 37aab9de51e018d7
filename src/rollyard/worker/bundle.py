"""The worker as one file, for images that have Python and nothing of ours."""

from __future__ import annotations

import io
import zipfile
from pathlib import Path

_PACKAGE = "rollyard_worker"


def build_zipapp() -> bytes:
    """An archive for `python3 FILE`. The same source always gives the same bytes."""
    folder = Path(__file__).parent
    files = {f"{_PACKAGE}/{file.relative_to(folder)}": file.read_bytes() for file in sorted(folder.rglob("*.py"))}
    return zip_sources(files, _PACKAGE)


def zip_sources(files: dict[str, bytes], package: str) -> bytes:
    """A zipapp of `files`, which runs `package`."""
    files = {**files, "__main__.py": f"import {package}.__main__\n".encode()}
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, source in files.items():
            # Not compressed, since an image's Python may lack zlib.
            archive.writestr(zipfile.ZipInfo(name), source)
    return content.getvalue()
