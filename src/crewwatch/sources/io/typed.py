"""Decoding records into typed structs, when any field may hold something else."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Annotated, Generic, TypeVar

import msgspec
from msgspec import Meta, Raw

from crewwatch.sources.io.files import repaired

T = TypeVar("T")

Count = Annotated[int, Meta(ge=0, lt=10**13)]
Amount = Annotated[float, Meta(ge=0, lt=1e13)]

# Each dropped field costs another pass over the record. One that needs more counts as malformed.
_MAX_DROPS = 32
# How msgspec names the place of an error: "... - at `$.message.content[2].id`". It hides a map's key as `[...]`.
_PLACE = re.compile(r" - at `\$((?:\.[\w$-]+|\[[0-9]+\])+)[^`]*`$")
_STEP = re.compile(r"\.([\w$-]+)|\[([0-9]+)\]")


class RecordDecoder(Generic[T]):
    """Every field of `kind` needs a default, which stands in for a value of the wrong type."""

    def __init__(self, kind: type[T]) -> None:
        self._kind = kind

    @cached_property
    def _decode(self) -> Callable[[bytes | Raw], T]:
        """Made for the first record, since a host has only some of the agents."""
        # Tools that rewrite JSON may quote its numbers, which `strict=False` accepts.
        return msgspec.json.Decoder(self._kind, strict=False).decode

    def decode(self, record: bytes | Raw) -> T | None:
        """None if it is malformed."""
        try:
            return self._decode(record)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return self._decode_damaged(repaired(bytes(record)))
        except RecursionError:
            return None

    def _decode_damaged(self, record: bytes) -> T | None:
        try:
            for _ in range(_MAX_DROPS):
                try:
                    return self._decode(record)
                except msgspec.ValidationError as error:
                    place = _PLACE.search(str(error))
                    if place is None:
                        return None
                    record = _without(record, [name or int(index) for name, index in _STEP.findall(place[1])])
        except (msgspec.DecodeError, RecursionError):
            return None
        return None


def _without(value: bytes | Raw, steps: list[str | int]) -> bytes:
    """The JSON with one value taken out. The others keep their bytes, and so their digests."""
    step, *deeper = steps
    if isinstance(step, int):
        elements = msgspec.json.decode(value, type=list[Raw])
        elements[step : step + 1] = [Raw(_without(elements[step], deeper))] if deeper else []
        return msgspec.json.encode(elements)
    fields = msgspec.json.decode(value, type=dict[str, Raw])
    inner = fields.pop(step)
    if deeper:
        fields[step] = Raw(_without(inner, deeper))
    return msgspec.json.encode(fields)


_TEXT = RecordDecoder(str)


def text_in(value: bytes | Raw) -> str:
    """For a value that has not been decoded. Empty if it is no string."""
    return _TEXT.decode(value) or ""
