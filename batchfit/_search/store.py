"""A folder of small JSON files, one for each job. It is only a cache, so no failure of it is an error."""

import contextlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

import platformdirs

FORMAT_VERSION = 1
#: Beyond these, the files that were used longest ago are deleted.
MOST_FILES = 500
_PREFIX = "batchfit-answer-"


def _path(key: str) -> Path:
    folder = os.environ.get("BATCHFIT_CACHE") or platformdirs.user_cache_dir("batchfit")
    return Path(os.path.expanduser(folder), f"{_PREFIX}{key}.json")


def read(key: str) -> Any:
    """None if there is nothing that this release can use."""
    try:
        stored = json.loads(_path(key).read_bytes())
        content = stored["content"] if stored["format_version"] == FORMAT_VERSION else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    with contextlib.suppress(OSError):
        os.utime(_path(key))
    return content


def write(key: str, content: Any) -> None:
    path = _path(key)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps({"format_version": FORMAT_VERSION, "content": content}, separators=(",", ":")))
        draft.replace(path)
        for oldest in sorted(path.parent.glob(f"{_PREFIX}*"), key=os.path.getmtime)[:-MOST_FILES]:
            oldest.unlink()
