"""The base of every record, and the hash that gives content an identity."""

import hashlib
import json

from pydantic import BaseModel, ConfigDict
from pydantic_core import to_jsonable_python


class Record(BaseModel):
    """Frozen, typed data. A stored record may gain fields with defaults, and never loses or renames one."""

    model_config = ConfigDict(frozen=True, defer_build=True)


def digest(*parts: object) -> str:
    """A stable hash of records and plain data, whatever the order of their keys."""
    return hashlib.sha256(json.dumps(to_jsonable_python(parts), sort_keys=True).encode()).hexdigest()[:16]
