"""How far a walk through a thread's pages has got. Anyone can make one up, so it is bounded."""

from datetime import datetime
from typing import Any

import attrs
from attrs.validators import ge, le

from ..rows.marks import Place
from .copy import Cut

_MOST_ROWS = 100_000_000


def _number(least: int = -1) -> Any:
    return attrs.field(validator=[ge(least), le(_MOST_ROWS)])


def _has_a_zone(_token: object, _field: object, time: Any) -> None:
    if time and not time.tzinfo:
        raise ValueError("a time needs a zone")


@attrs.frozen(kw_only=True)
class PageToken:
    # Reading goes on past this cut. It had `depth` rows before it, and `span` worth reading after.
    cut_time: datetime | None = attrs.field(validator=_has_a_zone)
    cut_position: int = _number()
    depth: int = _number(0)
    span: int = _number(0)
    # The place of the last message given, and the furthest position of any.
    time: datetime = attrs.field(validator=_has_a_zone)
    position: int = _number()
    tie: float
    furthest: int = _number()
    # A row with this index or a higher one may change a message that is still to come.
    next_index: int = _number(0)
    # Going backward: the highest position and time to come that a row before the cut changes, and
    # whether each row to come is known to be its message's only one.
    changed: int = _number()
    changed_time: datetime | None = attrs.field(validator=_has_a_zone)
    is_plain: bool
    was_gapless: (
        bool  # Or else the rows before the cut have shown that some are listed out of turn.
    )

    @property
    def last(self) -> Place:
        return Place(self.time, self.position, self.tie)

    @property
    def cut(self) -> Cut | None:
        return Cut(self.cut_time, self.cut_position) if self.cut_time else None
