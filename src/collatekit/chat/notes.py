"""Counts the records that `on_error="skip"` leaves out, by cause, so that one call warns once."""

from dataclasses import dataclass, field

from ..errors import warn

_NUMBERS_SHOWN = 5


@dataclass
class Note:
    kind: str  # the cause for which records were skipped
    example: str
    count: int = 1
    first_records: list[int] = field(default_factory=list)

    def records(self) -> str:
        more = ", ..." if self.count > len(self.first_records) else ""
        return f"record{'s' * (self.count > 1)} {', '.join(map(str, self.first_records))}{more}"


class Notes(dict[str, Note]):
    def add(self, note: Note) -> None:
        known = self.setdefault(note.kind, note)
        if known is not note:
            known.count += note.count
            known.first_records = (known.first_records + note.first_records)[:_NUMBERS_SHOWN]

    def warn(self, total: int) -> None:
        if self:
            lines = [f"- {note.kind}: {note.count} ({note.records()}). {note.example}" for note in self.values()]
            count = sum(note.count for note in self.values())
            warn("\n".join([f"tokenize_chats skipped {count} of {total} records:", *lines]))
