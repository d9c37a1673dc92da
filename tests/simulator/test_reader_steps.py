"""What each of the reader's operations finds on a model, and in how many requests."""

import json

import attrs
import pytest

from memorylayer_client import ChatMessage, PageLimitError, Request, Store, TransportError
from memorylayer_client._transcript.read.copy import UNREAD
from memorylayer_client._transcript.read.reader import Reader, everything
from tests.simulator.network import DirectTransport
from tests.support import Meter, foreign_row, ids, numbered, reply

pytestmark = pytest.mark.anyio


class Thread:
    """A thread that others change, and a reader of it. `replies` are given before the model's."""

    def __init__(self):
        self.server, self.replies, self.added = DirectTransport(pace=5), [], 0
        self.other, self.meter = Store(self.server, workspace="w"), Meter(self)
        self.reader = Reader(Store(self.meter, workspace="w")._api, "t")

    async def send(self, request):
        scripted = self.replies.pop(0) if self.replies else None
        return (scripted(request) if scripted else None) or self.server.answer(request)

    def _ask(self, method, path="", body=None):
        query, body = (("workspace_id", "w"),), json.dumps(body).encode()
        self.server.answer(Request(method, f"/v1/threads/t{path}", query=query, body=body))

    def add(self, count, batch=1, text="text"):
        for _ in range(count // batch):
            rows = [foreign_row(f"m{self.added + n + 1}", text) for n in range(batch)]
            self.added += batch
            self._ask("POST", "/messages", {"messages": rows})

    def delete(self, number):
        self._ask(
            "DELETE", f"/messages/{self.server.model.rows_of((None, 't'))[number].json['id']}"
        )

    async def read(self, size):
        copy = await self.reader.satisfy(UNREAD, lambda copy: size - len(copy.rows))
        self.meter.reset()
        return copy

    @property
    def requests(self):
        return len(self.meter.requests)


@pytest.fixture
def thread():
    return Thread()


def names(copy):
    return [row.message_id for row in copy.transcript.rows]


@pytest.mark.parametrize("length", [3, 40])
async def test_a_page_that_is_full_or_reaches_the_start_is_believed(thread, length):
    thread.add(length)
    copy = await thread.reader.extend(UNREAD, 10)
    assert (thread.requests, copy.is_whole) == (1, length == 3)


async def test_a_page_that_ends_early_is_checked(thread):
    thread.add(5)
    thread.delete(0)
    assert names(await thread.reader.extend(UNREAD, 10)) == ["m2", "m3", "m4", "m5"]
    assert thread.requests == 2
    thread.replies = [lambda request: reply(200, {"messages": [], "total_count": 5})]
    assert len(names(await thread.reader.extend(UNREAD, 10))) == 4


@pytest.mark.parametrize("operation", ["extend", "catch_up"])
async def test_a_deleted_thread_is_told_from_an_empty_one(thread, operation):
    thread.add(40)
    copy = await thread.read(20)
    await thread.other.delete_thread("t")
    found = await getattr(thread.reader, operation)(copy, *[10] * (operation == "extend"))
    assert (found.exists, found.rows) == (False, [])
    assert not (await thread.reader.extend(UNREAD, 10)).exists


async def test_extending_finds_a_message_that_an_update_has_moved(thread):
    thread.add(40)
    copy = await thread.read(10)
    await thread.other.update_message("t", ChatMessage.user("new", id="m25"))
    assert "m25" in names(await thread.reader.extend(copy, 20))


async def test_a_read_that_gains_nothing_ends(thread, monkeypatch):
    async def in_vain(copy, size):
        tries.append(size)
        assert len(tries) < 50
        return copy

    tries = []
    monkeypatch.setattr(thread.reader, "extend", in_vain)
    with pytest.raises(TransportError, match="keeps changing"):
        await thread.reader.satisfy(UNREAD, everything)


async def test_a_server_that_repeats_its_first_page_is_an_error(thread):
    def from_the_start(request):
        assert thread.requests < 40
        query = [(name, "0" if name == "offset" else value) for name, value in request.query]
        return thread.server.answer(attrs.evolve(request, query=tuple(query)))

    thread.add(1100, batch=100)
    copy = await thread.reader.extend(UNREAD, 1000)
    thread.replies = [from_the_start] * 50
    with pytest.raises(PageLimitError):
        await thread.reader.extend(copy, 1000)


@pytest.mark.parametrize("operation", ["catch_up", "catch_up_if_changed"])
async def test_a_short_copy_is_simply_read_again(thread, operation):
    thread.add(5)
    copy = await thread.read(10)
    assert await getattr(thread.reader, operation)(copy) is copy
    thread.add(1)
    assert len(names(await getattr(thread.reader, operation)(copy))) == 6
    assert thread.requests == 2


async def test_a_long_copy_is_checked_by_its_end_and_its_depth(thread):
    thread.add(60)
    copy = await thread.read(40)
    assert (await thread.reader.catch_up_if_changed(copy) is copy, thread.requests) == (True, 1)
    assert (await thread.reader.catch_up(copy) is copy, thread.requests) == (True, 3)
    thread.add(2)
    found = await thread.reader.catch_up(copy, only_the_end=True)
    assert (names(found), thread.requests) == ([*names(copy), "m61", "m62"], 4)


@pytest.mark.parametrize("length", [60, 1200])
async def test_a_plain_delete_lets_the_older_rows_go(thread, length):
    thread.add(length - 20, batch=20)
    thread.add(20)
    copy = await thread.read(length)
    thread.delete(30)
    assert len((await thread.reader.catch_up(copy)).rows) < 10
    assert thread.requests == 2


@pytest.mark.parametrize("text", ["small", "large" * 4000])
async def test_an_update_costs_a_look_at_the_old_row_and_keeps_the_copy(thread, text):
    thread.add(20)
    thread.add(2, text=text)
    thread.add(40)
    copy = await thread.read(50)
    await thread.other.update_message("t", ChatMessage.user("new", id="m22"))
    found = await thread.reader.catch_up(copy)
    assert (names(found), found.transcript.dead) == (names(copy), [])
    assert thread.requests <= 4 and thread.meter.bytes < 5000


async def test_the_first_row_can_be_tidied_away_too(thread):
    thread.add(30)
    copy = await thread.read(40)
    await thread.other.update_message("t", ChatMessage.user("new", id="m1"))
    assert names(await thread.reader.catch_up(copy)) == names(copy)


async def test_so_can_a_second_copy_at_the_end(thread):
    thread.add(30)
    thread.add(1, text="large" * 4000)
    thread.added = 0
    thread.add(2, batch=2)
    copy = await thread.read(40)
    thread.delete(-1)
    thread.delete(-1)
    assert names(await thread.reader.catch_up(copy)) == names(copy)


@pytest.mark.parametrize("answer", ["the row", "nothing"])
async def test_a_large_row_that_is_still_there_does_not_hide_a_plain_delete(thread, answer):
    def by_index(request):
        is_empty = answer == "nothing" and "after_index" in dict(request.query)
        return reply(200, {"messages": [], "total_count": 81}) if is_empty else None

    thread.add(60)
    thread.added = 29
    thread.add(1, text="large" * 4000)  # A second copy, and so a dead row.
    thread.added = 70
    thread.add(20)
    copy = await thread.read(70)
    thread.delete(40)
    thread.replies = [by_index] * 10
    assert "m41" not in names(await thread.reader.catch_up(copy))


async def test_a_large_first_message_is_not_sent_to_show_that_it_is_there(thread):
    thread.add(1, text="large" * 4000)
    thread.add(20)
    copy = await thread.read(30)
    assert await thread.reader.catch_up_if_changed(copy) is copy and thread.meter.bytes < 2000


async def test_large_rows_at_the_end_are_not_read_again(thread):
    thread.add(20)
    thread.add(1, text="large" * 4000)
    copy = await thread.read(10)
    assert await thread.reader.catch_up(copy) is copy
    thread.add(1)
    assert names(await thread.reader.catch_up(copy)) == [*names(copy), "m22"]
    assert thread.meter.bytes < 5000


async def test_a_copy_that_has_fallen_far_behind_is_dropped_at_once(thread):
    thread.add(20)
    copy = await thread.read(10)
    thread.add(900, batch=3)
    assert names(await thread.reader.catch_up(copy))[-1] == "m920"
    assert thread.requests == 1


async def test_a_copy_that_is_a_page_behind_is_kept(thread):
    await thread.other.save_history("t", numbered(30, "n"))
    copy = await thread.read(30)
    thread.add(90, batch=3)
    assert names(await thread.reader.catch_up(copy))[:30] == ids(numbered(30, "n"))
    assert thread.requests <= 3


async def test_an_update_in_a_batch_of_large_rows_reads_one_of_them(thread):
    thread.add(20)
    thread.add(5, batch=5, text="large" * 4000)
    thread.add(40)
    copy = await thread.read(60)
    await thread.other.update_message("t", ChatMessage.user("new", id="m21"))
    assert names(await thread.reader.catch_up(copy)) == names(copy)
    assert thread.meter.bytes < 30_000
