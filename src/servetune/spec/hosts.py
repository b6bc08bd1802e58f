"""The spec's `[[hosts]]`: where launches run."""

import re
from typing import Annotated

from pydantic import BeforeValidator, field_validator

from servetune.spec.section import Section


def _devices(value: object) -> object:
    return str(value).replace(",", " ").split() if isinstance(value, str | int) else value


class HostSpec(Section):
    """Where launches run. With no keys, this machine."""

    devices: Annotated[list[str], BeforeValidator(_devices)] = []
    """The accelerators to use, by index. Empty: all of them."""

    @field_validator("devices")
    @classmethod
    def _indexes(cls, devices: list[str]) -> list[str]:
        # A UUID would be a second name for a device, which its lane could not tell from another.
        if wrong := [device for device in devices if not re.fullmatch(r"\s*[0-9]{1,3}\s*", device)]:
            raise ValueError(f"{wrong[0]!r} is not a device's index; write them as [0, 1]")
        return list(dict.fromkeys(str(int(device)) for device in devices))
