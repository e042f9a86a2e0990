"""Collects what is worth a warning, so that one call warns once for each kind of thing."""

import warnings
from dataclasses import dataclass, field

CONTROL_TOKEN, DROPPED_NULL = "control token", "dropped null"
_NUMBERS_SHOWN = 5


@dataclass
class Note:
    kind: str  # one of the two above, or the cause for which records were skipped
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

    def warn(self, total: int, is_batch: bool) -> None:
        """For a batch of a `map`, two warnings name no record. Python then shows them once, not for each batch."""
        messages = []
        if note := self.get(CONTROL_TOKEN):
            messages.append(
                f"The text of {'some records' if is_batch else note.records()} spells a control token, such as "
                f"{note.example!r}. The tokenizer makes a real control token of it, as it does at inference. The loss "
                "mask is still right. Remove such text if it is not meant."
            )
        if note := self.get(DROPPED_NULL):
            messages.append(
                f"Keys whose value is None were dropped from the tool calls or the tools of "
                f"{'some records' if is_batch else note.records()}, because Arrow fills missing keys with None. To "
                "keep a real null, and the order of the keys, store arguments and tools as JSON text."
            )
        if skipped := [note for note in self.values() if note.kind not in (CONTROL_TOKEN, DROPPED_NULL)]:
            lines = [f"- {note.kind}: {note.count} ({note.records()}). {note.example}" for note in skipped]
            count = sum(note.count for note in skipped)
            messages.append("\n".join([f"tokenize_chats skipped {count} of {total} records:", *lines]))
        for message in messages:
            warnings.warn(message, stacklevel=3)
