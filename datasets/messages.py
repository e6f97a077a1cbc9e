"""Messages that carry the parameters they mention as data, so that each interface can choose their spelling."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self


class Segment(NamedTuple):
    text: str
    #: The parameter that `text` spells in Python, such as "draws" or "method=NUTS". None for plain text.
    parameter: str | None = None


class Message(str):
    """A string in Python's spelling that keeps its `segments`. `+` preserves them, and f-strings do not."""

    segments: tuple[Segment, ...]

    def __new__(cls, segments: Iterable[Segment]) -> Self:
        segments = tuple(segments)
        message = super().__new__(cls, "".join(segment.text for segment in segments))
        message.segments = segments
        return message

    def __reduce__(self) -> tuple[type[Self], tuple[tuple[Segment, ...]]]:
        return type(self), (self.segments,)

    def __add__(self, other: str) -> Message:
        return Message((*self.segments, *get_segments(other)))

    def __radd__(self, other: str) -> Message:
        return Message((*get_segments(other), *self.segments))


def mention_parameter(parameter: str, text: str) -> Message:
    """Return a message that reads `text` in Python and refers to `parameter`."""
    return Message([Segment(text, parameter)])


def get_segments(message: str) -> tuple[Segment, ...]:
    """Return the segments of `message`. A plain string is one segment."""
    return message.segments if isinstance(message, Message) else (Segment(message),)


def join_messages(separator: str, messages: Iterable[str]) -> Message:
    """Return `separator.join(messages)` with the segments of `messages` preserved."""
    segments = [segment for message in messages for segment in (Segment(separator), *get_segments(message))]
    return Message(segments[1:])


def render_message(message: str, spellings: Mapping[str, str]) -> str:
    """Return `message` with each parameter in `spellings` spelled as given there."""
    return "".join(spellings.get(parameter or "", text) for text, parameter in get_segments(message))


METHOD_NUTS = mention_parameter("method=NUTS", "tz.NUTS()")
