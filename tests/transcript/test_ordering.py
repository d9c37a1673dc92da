import random
from datetime import UTC, datetime, timedelta

import pytest

from memorylayer_client._transcript.read.copy import NO_THREAD
from memorylayer_client._transcript.rows.marks import Mark, Place
from memorylayer_client._transcript.rows.ordering import is_regular, resolve
from memorylayer_client._transcript.rows.row import Row


def at(seconds):
    return datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)


def rows(text):
    """Each is written as name:index:seconds."""
    fields = [word.split(":") for word in text.split()]
    return [Row(name, int(index), at(float(time)), name, None) for name, index, time in fields]


@pytest.mark.parametrize(
    ("listed", "count", "order"),
    [
        ("a:0:0 b:1:0 c:2:1", 3, "abc"),
        ("a:0:0 c:0:1 b:1:0", 2, "abc"),  # An overlap.
        ("c:0:1 b:1:0", 2, "bc"),  # The same, once a has gone.
        ("a:0:60 b:1:0 c:2:1", 3, "abc"),  # The clock stepped back.
        ("b:0:60 a:1:0", 1, "ab"),  # A stranded row, and one that reused an index below it.
        ("a:0:0 c:0:60 b:1:0", 2, "abc"),
        ("b:0:60 a:1:0 c:1:61", 2, "abc"),
    ],
)
def test_the_order_is_by_time_unless_the_clock_has_stepped_back(listed, count, order):
    assert "".join(row.id for row in resolve(rows(listed), count).rows) == order


@pytest.mark.parametrize("listed", ["a:0:0 b:0:1", "a:0:1 b:1:0", "a:0:0 b:2:1"])
def test_a_shared_index_a_fall_in_time_or_a_short_count_is_irregular(listed):
    assert is_regular(rows("a:0:0 b:1:0"), 2)
    assert not is_regular(rows(listed), 2)


def test_marks_count_also_where_every_row_has_one():
    first, second = rows("a:0:0 b:1:1")
    first.mark, second.mark = Mark(version=1), Mark(place=Place(at(0), 0, -1.0))
    assert resolve([first, second], 2).rows == [second, first]


@pytest.mark.parametrize("seed", range(5))
def test_rows_taken_in_one_by_one_stand_as_they_do_when_resolved_together(seed):
    chance = random.Random(seed)
    for _ in range(100):
        copy, count, clock = NO_THREAD, 0, 0.0
        for step in range(12):
            clock += chance.choices([0.5, 3, -0.4, 0, -60], [20, 3, 8, 3, 1])[0]
            first = max(count - chance.choice([0, 0, 1, 3]), 0)
            names = [chance.choices([f"{step}{half}", "again"], [30, 1])[0] for half in "ab"]
            batch = [
                Row(f"{step}/{n}", first + n, at(clock), name, None) for n, name in enumerate(names)
            ]
            if chance.random() < 0.05:
                batch[0].mark = Mark(version=1, place=Place(at(chance.uniform(-1, 4)), 0))
            count = max(count, first + 2)
            copy = copy.with_end(batch[::-1], 0, count)
            whole = resolve(copy.rows[::-1], count).rows
            assert copy.transcript.rows == whole
            assert copy.transcript.live == {row.message_id: row for row in whole}
