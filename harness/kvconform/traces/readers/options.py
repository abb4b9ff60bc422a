"""What a user says of a source."""

from dataclasses import dataclass

from kvconform.errors import InputError
from kvconform.support import limits
from kvconform.support.documents import suggestion
from kvconform.traces.readers.clocks import TIME_UNITS
from kvconform.traces.readers.formats import FORMATS
from kvconform.traces.readers.logs.envelopes import NAMED_FIELDS


@dataclass(frozen=True)
class ReadOptions:
    format: str | None = None
    block_size: int | None = None
    model: str | None = None
    skip_bad_rows: bool = False
    time_unit: str | None = None
    new_turns: bool | None = None
    fields: dict[str, str] | None = None
    """Paths in a row, by what they hold."""
    image_tokens: int | None = None

    def __post_init__(self) -> None:
        for what, name, known in (
            ("trace format", self.format, list(FORMATS)),
            ("time unit", self.time_unit, list(TIME_UNITS)),
            *(("field", name, list(NAMED_FIELDS)) for name in self.fields or ()),
        ):
            if name is not None and name not in known:
                raise InputError(f"unknown {what} {name!r}. {suggestion(name, known)}")
        if self.block_size is not None and not 1 <= self.block_size <= limits.BLOCK_TOKENS:
            raise InputError(
                f"the trace's block size must be from 1 to {limits.BLOCK_TOKENS:,}, not {self.block_size}"
            )
