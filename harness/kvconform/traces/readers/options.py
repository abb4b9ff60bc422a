"""The user's options for reading a trace."""

from dataclasses import dataclass

from kvconform.errors import InputError
from kvconform.support import limits
from kvconform.support.documents import suggestion
from kvconform.traces.readers.formats import FORMATS
from kvconform.traces.readers.logs.envelopes import NAMED_FIELDS
from kvconform.traces.readers.logs.paths import list_path
from kvconform.traces.readers.time_bases import TIME_UNITS


@dataclass(frozen=True)
class ReadOptions:
    """The options that say how to read a trace, from the command line or from a case's `source`."""

    format: str | None = None
    block_size: int | None = None
    model: str | tuple[str, ...] | None = None
    """The name or names of the one model whose rows are kept."""
    skip_bad_rows: bool = False
    time_unit: str | None = None
    new_turns: bool | None = None
    fields: dict[str, str] | None = None
    """The --trace-field values, which map a name such as "request" to its path in a row."""
    image_tokens: int | None = None

    @property
    def models(self) -> tuple[str, ...]:
        return (self.model,) if isinstance(self.model, str) else tuple(self.model or ())

    def __post_init__(self) -> None:
        for what, name, known in (
            ("trace format", self.format, list(FORMATS)),
            ("time unit", self.time_unit, list(TIME_UNITS)),
            *(("field", name, list(NAMED_FIELDS)) for name in self.fields or ()),
        ):
            if name is not None and name not in known:
                raise InputError(f"unknown {what} {name!r}. {suggestion(name, known)}")
        request_list_path = f"{list_path((self.fields or {}).get('request', ''))}."
        for name, path in (self.fields or {}).items():
            if list_path(path) and not request_list_path.startswith(f"{list_path(path)}."):
                raise InputError(
                    f"the path {path!r} of the {name} has a * for a list that the request's path does not "
                    "walk. Give the request the same *, or name one item by its number."
                )
        if self.block_size is not None and not 1 <= self.block_size <= limits.BLOCK_TOKENS:
            raise InputError(
                f"the trace's block size must be from 1 to {limits.BLOCK_TOKENS:,}, not {self.block_size}"
            )
