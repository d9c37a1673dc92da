"""Followers in a schedule. Each applies its events to a plain dict, which must end as a load."""

import json
import random
import re
from contextlib import aclosing
from datetime import datetime
from itertools import count, pairwise

import trio

from memorylayer_client import FollowReset, MessageRemoved, MessageUpdated
from tests.simulator.checks import lacks_a_hidden_row

PACE = {"interval": 0.004, "max_interval": 0.04}
OTHER_THREADS = 7  # Enough for a Store to go by the thread list.


class Tab:
    """A client of a shared Store. It may be slow, give up its waits, or reconnect by cursor."""

    def __init__(self, followers, name, user, window, store):
        self.followers, self.name, self.user = followers, name, user
        self.window, self.store, self.chance = window, store, followers.chance
        self.habit = self.chance.choice(["steady", "slow", "impatient", "resuming", "resuming"])
        self.shown, self.cursor, self.since = {}, None, None

    async def run(self):
        await trio.sleep(self.chance.uniform(0, 0.05))
        for life in count():
            async with aclosing(self.store.follow("t", cursor=self.cursor, **PACE)) as events:
                await self.read(events)
            await trio.sleep(self.chance.uniform(0, 0.03))
            if self.chance.random() < 0.5:
                new_store = self.followers.schedule.new_store
                self.store = new_store(f"{self.name}.{life}", self.user, window=self.window)

    async def read(self, events):
        while True:
            gives_up = self.habit == "impatient" and not self.followers.ending
            with trio.move_on_after(self.chance.uniform(0, 0.006) if gives_up else 1e9):
                self.apply(await anext(events))
            if self.habit == "slow" and not self.followers.ending:
                await trio.sleep(self.chance.uniform(0, 0.03))
            # Each resume repeats the updates that raced, so it needs some longer lives to finish.
            odds = 0.1 if self.followers.ending else 0.4
            if self.habit == "resuming" and self.chance.random() < odds:
                return

    def apply(self, event):
        shown, message = self.shown, getattr(event, "message", None)
        self.followers.schedule.log(self.name, "GETS", type(event).__name__, message or event)
        if isinstance(event, FollowReset):
            assert self.cursor
            assert self.followers.may_reset(self.user), "reset, though every change left a mark"
            self.shown, self.since = {}, None
        elif isinstance(event, MessageRemoved):
            del shown[event.message_id]
        else:
            assert (message.id in shown) == isinstance(event, MessageUpdated), event
            assert shown.get(message.id) != message or self.habit == "resuming", event
            shown[message.id] = message
        self.cursor = event.cursor
        self.since = self.since or self.followers.schedule.network.model.now()

    def problems(self, final):
        """With a window, it has an end of the thread, with all that was first stored since."""
        start = len(final) - len(self.shown) if self.window else 0
        wanted = {message.id: message for message in final[max(start, 0) :]}
        overlapped = self.followers.writers_overlapped(self.user)
        if self.window and overlapped:
            wanted = {message.id: message for message in final if message.id in self.shown}
        is_wrong = self.shown != wanted or not (overlapped or [*self.shown] == [*wanted])
        schedule, shown = self.followers.schedule, list(self.shown.values())
        if is_wrong and not lacks_a_hidden_row(schedule, self.user, shown, wanted.values()):
            texts = [[message.text for message in some] for some in (self.shown.values(), final)]
            yield f"{self.name} ({self.habit}, window {self.window}) shows {texts[0]} of {texts[1]}"
        if missed := self.followers.stored_since(self.user, self.since, final) - self.shown.keys():
            yield f"{self.name} ({self.habit}, window {self.window}) lacks {sorted(missed)}"


class Followers:
    def __init__(self, schedule):
        # A generator of their own, so that their draws do not change the workers' calls.
        self.schedule, self.chance = schedule, random.Random(schedule.chance.random())
        self.tabs, self.ending = [], False

    def start(self, nursery):
        chance = self.chance
        for number in range(chance.choice([0, 1, 1, 2])):
            user, window = chance.choice(self.schedule.users), chance.choice([None, None, 3, 10])
            store = self.schedule.new_store(f"backend{number}", user, window=window)
            for letter in "abc"[: chance.randint(1, 3)]:
                self.tabs.append(Tab(self, f"tab{number}{letter}", user, window, store))
                nursery.start_soon(self.tabs[-1].run)
            for other in range(OTHER_THREADS if chance.random() < 0.2 else 0):
                nursery.start_soon(self._follow_an_empty_thread, store, f"other{other}")

    async def _follow_an_empty_thread(self, store, thread_id):
        async for event in store.follow(thread_id, **PACE):
            raise AssertionError(event)

    async def check(self, loaded):
        """`loaded` maps each user to the whole of their thread, which no longer changes."""
        self.ending, problems = True, []
        for wait in [0.1, 0.1, 0.3, 1, 2] if self.tabs else []:
            await trio.sleep(wait)
            if not (
                problems := [one for tab in self.tabs for one in tab.problems(loaded[tab.user])]
            ):
                break
        return problems

    def _writes(self, user, method):
        requests = ((one, one.request) for one in self.schedule.network.exchanges)
        return [one for one, r in requests if (r.method, r.authority.subject_id) == (method, user)]

    def writers_overlapped(self, user):
        appends = [one for one in self._writes(user, "POST") if one.request.body]
        spans = sorted((one.began, one.ended) for one in appends)
        overlap = any(later[0] <= earlier[1] for earlier, later in pairwise(spans))
        return overlap or (self.schedule.skew and self._was_moved(user))

    def stored_since(self, user, time, final):
        """The messages that were put at the thread's end after that time."""
        rows = [row.json for row in self.schedule.network.model.rows_of((user, "t"))]
        new, old = set(), set()
        for row in rows if time else ():
            own = row["metadata"]["scitrera"]
            delay = datetime.fromisoformat(row["created_at"]) - datetime.fromisoformat(time)
            is_late = delay.total_seconds() > max(self.schedule.skew, 0)
            is_placed = "place" in own.get("memorylayer_client_mark", {})
            (new if is_late and not is_placed else old).add(own["message_id"])
        return (new - old) & {message.id for message in final}

    def may_reset(self, user):
        """Whether a message may have gone by now without a mark, or with one for a later place."""
        if "ask" in self.schedule.mix:
            return True  # A reply's writes are made by a task that belongs to no call.
        if any(
            re.search(rb'"[ms]\d+":\[[1-9]', e.request.body) for e in self._writes(user, "POST")
        ):
            return True  # It was brought back and replaced again.
        if self.schedule.skew and self._was_moved(user):
            return True
        calls = [one.call for one in self._writes(user, "DELETE") if one.call]
        calls += [one.call for one in self._writes(user, "POST") if one.call.kind == "clear"]
        removes = any(one.call.kind == "remove" for one in self._writes(user, "POST"))
        if removes and self.writers_overlapped(user):
            return True
        return self.schedule.odds["rollback"] or any(
            call.kind in ("clear", "delete") or call.outcome != "ok" for call in calls
        )

    def _was_moved(self, user):
        """Whether a batch was listed behind an earlier one, whose replica's clock was ahead."""
        replies = [json.loads(e.reply.body) for e in self._writes(user, "POST") if e.reply]
        rows = [reply["messages"][0] for reply in replies if reply.get("messages")]
        stamps = [(datetime.fromisoformat(r["created_at"]), r["message_index"]) for r in rows]
        return any(a[1] > b[1] for a, b in pairwise(sorted(stamps)))
