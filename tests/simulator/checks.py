"""What must be true of a schedule's calls and of the thread that they leave, as a plain list."""

import functools
import json
import math
from collections import Counter
from datetime import datetime
from itertools import chain, combinations, pairwise

from memorylayer_client._transcript.rows.revisions import was_loaded
from tests.support import text_of

SAVES = ("save", "append", "save_update", "exclusive", "replace")
UPDATES = ("update", "save_update", "replace")
DELIBERATE = ("append", "replace")  # They store a removed message anew.
REFUSALS = ("StaleHistoryError", "ValueError")


def ids(messages):
    return [message.id for message in messages]


async def everything(schedule, followers):
    problems, loaded = [], {}
    for user in schedule.users:
        store = schedule.new_store("reader", user)
        final = loaded[user] = await store.load_history("t", window=None)
        history = schedule.history(user, final)
        problems += [*history.problems(), *await readers_agree(schedule, user, store, final)]
    problems += await followers.check(loaded)
    for worker in schedule.workers:
        for size in (schedule.chance.randint(1, 12), None):
            window, final = await worker.store.load_history("t", window=size), loaded[worker.user]
            expected = final[-(size or len(final)) :]
            if window != expected and not lacks_a_hidden_row(
                schedule, worker.user, window, expected
            ):
                problems.append(f"{worker.store_name}'s copy gives {ids(window)}, of {ids(final)}")
    for user in schedule.users:
        problems += await one_row_each(schedule, user, loaded[user])
    return problems


def lacks_a_hidden_row(schedule, user, window, expected):
    """Whether a slow replica stored it beside another append, and a delete made up for its place.

    That leaves the thread's count, its end and the depth of a copy all as they were.
    """
    replies = [exchange.reply for exchange in schedule.network.exchanges if exchange.reply]
    if not schedule.skew or all(reply.status != 204 for reply in replies):
        return False
    receipts = [json.loads(reply.body) for reply in replies if reply.status == 201]
    uses = Counter(row["message_index"] for one in receipts for row in one.get("messages", ()))
    rows = [row.json for row in schedule.network.model.rows_of((user, "t"))]
    lacking = {message.text for message in expected if message not in window}
    return any(
        text_of(row) in lacking
        and uses[row["message_index"]] > 1
        and lower["message_index"] < row["message_index"]
        and lower["created_at"] > row["created_at"]
        for row in rows
        for lower in rows
    )


async def readers_agree(schedule, user, store, final):
    problems, chance = [], schedule.chance
    # Each reads on a Store that is new, and on one that has read the whole thread.
    for reader in (lambda: schedule.new_store("cold", user), lambda: store):
        for size in (1, chance.randint(2, 12)):
            if (window := await reader().load_history("t", window=size)) != final[-size:]:
                problems.append(f"a window of {size} is {ids(window)}, of {ids(final)}")
        size = chance.choice([2, 5, 50])
        for newest_first in (False, True):
            paged, token = [], None
            while token or not paged:
                pager = reader().messages("t", page_size=size, newest_first=newest_first)
                page = await pager.page(token)
                paged, token = [*paged, page.items], page.next_token
            paged = [message for items in paged for message in items]
            if paged != (final[::-1] if newest_first else final):
                way = "backward" if newest_first else "forward"
                problems.append(f"pages of {size} {way} give {ids(paged)}, of {ids(final)}")
    return problems


async def tidy(schedule, user):
    store = schedule.new_store("tidier", user, window=None)
    await store.load_history("t")
    await store.remove_messages("t", ["none"])


async def one_row_each(schedule, user, final):
    """Other clients see each message once: at once if all went well, or else after one write."""
    calls = [call for call in schedule.calls if call.kind != "load"]
    in_turn = all(a.ended <= b.started and a.store == b.store for a, b in pairwise(calls))
    failed = any(call.outcome != "ok" for call in calls)
    late = any(exchange.doubtful for exchange in schedule.network.exchanges)
    if (
        failed
        or late
        or not (in_turn or ("update" not in schedule.mix and len(schedule.users) == 1))
    ):
        await tidy(schedule, user)
    rows = [row.json for row in schedule.network.model.rows_of((user, "t"))]
    stored = Counter(text_of(row) for row in rows)
    marks = [row["metadata"]["scitrera"]["memorylayer_client_mark"] for row in rows]
    is_the_only_clear = sum("cleared" in mark for mark in marks) == 1
    tombstones = [row for row, mark in zip(rows, marks, strict=True) if "tombstone" in mark]
    has_raced = any(
        sum(mark["seen"][1:]) != row["message_index"] or not has_seen(mark, tombstones)
        for row, mark in zip(rows, marks, strict=True)
        if final and row["metadata"]["scitrera"]["message_id"] == final[-1].id
    )
    if not final or has_raced or is_the_only_clear:
        stored -= Counter({None: len(tombstones)})  # No message can take them over yet.
    is_wrong = stored != Counter(message.text or None for message in final)
    return [f"the rows of {user} are {stored}, for {ids(final)}"] if is_wrong else []


def has_seen(mark, rows):
    time, count = datetime.fromisoformat(mark["seen"][0]), mark["seen"][1]
    return all(
        datetime.fromisoformat(row["created_at"]) <= time and row["message_index"] < count
        for row in rows
    )


class History:
    def __init__(self, schedule, user, final):
        self.user, self.final = user, {message.id: message for message in final}
        self.order = {name: n for n, name in enumerate(self.final)}
        self.calls = [call for call in schedule.calls if call.user == user]
        self.rolls_back, self.skew = schedule.odds["rollback"] > 0, schedule.skew
        rows = [row.json for row in schedule.network.model.rows_of((user, "t"))]
        self.rows = {row["metadata"]["scitrera"]["message_id"]: row for row in reversed(rows)}
        self.exchanges = schedule.network.exchanges
        self.writes = {call: [] for call in self.calls}
        for exchange in schedule.network.exchanges:
            if exchange.call in self.writes and exchange.request.method != "GET":
                self.writes[exchange.call].append(exchange)
        self.may_miss_a_mark = not schedule.verify and self.has_overlap()
        self.sent = functools.cache(self._sent)
        self.moved_at = dict(sorted(self.moves())) if schedule.skew else {}

    def problems(self):
        for call in self.calls:
            if call.outcome == "ok" and call.kind in SAVES:
                yield from self.kept_in_order(call)
            if call.outcome == "ok" and call.kind in UPDATES:
                yield from self.updated(call)
            if call.outcome == "ok":
                yield from self.stays_gone(call)
                yield from self.summaries_go(call)
            if call.outcome in REFUSALS:
                yield from self.refused(call)
            if check := getattr(self, f"after_{call.kind}", None):
                yield from check(call)
        for message in self.final.values():
            if message.text.split("/")[1] != self.user:
                yield f"{self.user} has {message.text}"

    def has_overlap(self):
        """Whether two appends got one index. Without `verify`, neither writer sees the other."""
        replies = [e.reply for e in chain(*self.writes.values()) if e.reply.status == 201]
        indexes = [r["message_index"] for one in replies for r in json.loads(one.body)["messages"]]
        return len(set(indexes)) < len(indexes)

    def last_effect(self, call):
        """When the last of its writes landed, which may be long after it ended."""
        return max([call.ended, *(exchange.ended for exchange in self.writes[call])])

    def takes_back(self, call, name):
        """A call that finds that it has lost deletes the rows that it has added."""
        deletes = [e for e in self.writes[call] if e.request.method == "DELETE"]
        deletes = [e for e in deletes if e.request.path.split("/")[-1] != "commit"]
        may_lose = call.kind in ("save", "save_update", "exclusive", "replace")
        return may_lose and call.outcome != "ok" and deletes and name in self.sent(call)

    def takes_out(self, call, name):
        if call.kind in ("remove", "replace") and name in call.names:
            return True
        if name.startswith("summary") and call.kind in (*UPDATES, "remove", "compact"):
            return True
        if self.drops_a_new_thread(call):
            return True
        return call.kind in ("clear", "delete") or self.takes_back(call, name)

    def drops_a_new_thread(self, call):
        """A stale write deletes the thread that it made, late, and another's delete came first."""
        drops = [
            e
            for e in self.writes[call]
            if (e.request.method, e.request.path[-2:]) == ("DELETE", "/t")
        ]
        deletes = [one for one in self.calls if one.kind == "delete"]
        return any(call.started < one.started < drop.ended for drop in drops for one in deletes)

    def may_be_gone(self, name, since):
        """Whether someone asked for the message to go, with effect after that time.

        What is left of a removal that has succeeded does no harm. Nothing outlives a late DELETE of
        the thread.
        """
        for call in self.calls:
            is_over = call.outcome == "ok" and call.kind != "delete"
            if self.takes_out(call, name) and since < (
                call.ended if is_over else self.last_effect(call)
            ):
                return True
        return self.met_a_late_delete(name, since)

    def met_a_late_delete(self, name, since):
        """A row's DELETE that was given up on hit the same id in a thread that was begun again.

        Nothing of the old thread is left to tell another Store that the id is spent.
        """
        late = [e for e in chain(*self.writes.values()) if e.doubtful and e.ended > since]
        late = [e for e in late if (e.request.method, e.reply.status) == ("DELETE", 204)]
        deletes = [call.started for call in self.calls if call.kind == "delete"]
        return any(
            one.request.path.endswith(row["id"]) and min(deletes) < append.began < one.ended
            for one in (late if deletes else ())
            for append in chain(*self.writes.values())
            if append.sender != one.sender
            for row in json.loads(append.request.body or "{}").get("messages", ())
            if row["metadata"]["scitrera"]["message_id"] == name
        )

    def undisturbed(self, name):
        return not self.may_be_gone(name, -1)

    def sent_rows(self, call):
        bodies = (json.loads(e.request.body or "{}") for e in self.writes[call])
        return [row["metadata"]["scitrera"] for body in bodies for row in body.get("messages", ())]

    def _sent(self, call):
        return {row["message_id"] for row in self.sent_rows(call)}

    def reported(self, call):
        """The messages that a call vouches for, and that nobody has taken out since."""
        for name in ids(call.messages):
            # A take-back leaves no mark, and a Store does not read back to what it has saved.
            is_unseen = name not in call.result.appended and (
                self.was_taken_back(name) or (self.may_miss_a_mark and not self.undisturbed(name))
            )
            if not (
                name in call.result.replaced or is_unseen or self.may_be_gone(name, call.started)
            ):
                yield name

    def kept_in_order(self, call):
        for name in call.result.replaced:
            if self.undisturbed(name) and not self.was_never_confirmed(name, call):
                yield f"{call.store} was told that {name} had been taken out"
        names = list(self.reported(call))
        if lost := [name for name in names if name not in self.final]:
            yield f"{call.store} saved {lost} at {call.started:.4f}, and they are lost"
        misplaced = getattr(call.result, "misplaced", ())
        names = [name for name in names if name in self.final and name not in misplaced]
        names = [name for name in names if self.final[name].role == "user"]
        if any(self.order[a] > self.order[b] for a, b in pairwise(names)):
            names = [name for name in names if not self.is_unnoticed_copy(name, call)]
            loaded_at, own = self.loaded_at(call), call.result.appended
            names = [n for n in names if n in own or not self.was_on_its_way(n, loaded_at)]
        swapped = [(a, b) for a, b in pairwise(names) if self.order[a] > self.order[b]]
        if any(not self.was_torn(call, b, a) for a, b in swapped):
            yield f"{call.store} saved {names} at {call.started:.4f}; the order is {[*self.final]}"

    def was_torn(self, call, first, second):
        """Whether the call built on what a rollback had left of an unfinished batch."""
        others = (ids(c.messages) for c in self.calls if c.started < call.started < c.ended)
        return self.rolls_back and any((first, second) in combinations(one, 2) for one in others)

    def was_on_its_way(self, name, since):
        """Whether a slow replica stored it, and its save put it in its place only after that time.

        Until then loads show it too early, and a list that was loaded then has it there.
        """
        return self.moved_at.get(name, -1) > since

    def moves(self):
        """Yield each message whose place a slow replica left open, with when that was settled."""
        stored = {}
        for exchange in sorted(chain(*self.writes.values()), key=lambda e: e.ended):
            for row in json.loads(exchange.reply.body or "{}").get("messages", ()):
                own = row["metadata"]["scitrera"]
                name, place = own["message_id"], own.get("memorylayer_client_mark", {}).get("place")
                time, index = place[:2] if place else (row["created_at"], row["message_index"])
                time = datetime.fromisoformat(time)
                if place and time > stored.get((name, index), time):
                    yield name, exchange.ended
                # A slow replica's second copy, under another row id, counts as the first.
                if not place and any(
                    n == name and i < index and t > time for (n, i), t in stored.items()
                ):
                    yield name, math.inf
                stored[name, index] = max(time, stored.get((name, index), time))

    def loaded_at(self, call):
        worker = call.store.split(".")[0]
        loads = [c for c in self.calls if c.kind == "load" and c.store.split(".")[0] == worker]
        return max((c.started for c in loads if c.started < call.started), default=call.started)

    def is_unnoticed_copy(self, name, call):
        """Whether it was stored earlier under another row id, further back than the Store read.

        The server cannot refuse such a copy. Loads give the first one, in its old place.
        """
        own = [c for c in self.calls if c.store == call.store and c.started <= call.started]
        adds = [n for n, c in enumerate(own) if name in getattr(c.result, "appended", ())]
        since = own[adds[-1] :] if adds else []
        said = b"".join(e.request.body + e.reply.body for e in self.exchanges if e.call in since)
        return bool(adds) and self.rows[name]["id"].encode() not in said

    def was_never_confirmed(self, name, call):
        """A load can show a row that is then rolled back. Its own writer stores it again."""
        return self.rolls_back and not self.was_saved_before(name, call)

    def changes(self, call):
        """The messages that a call may write over stored ones. A stale list changes none."""
        if call.kind == "save_update":
            # A message of the shared script is made anew, which changes what the Store has saved.
            made = [m for m in call.messages if m.id[0] == "s" and not was_loaded(m)]
            return made + [
                m for m in call.messages if m.id not in call.known or m.text in call.edits
            ]
        return call.messages if call.kind in UPDATES else []

    def updated(self, call):
        """The text is this call's, or that of a change that did not end before this one began."""
        for message in call.messages:
            is_change = call.kind != "save_update" or message.id in call.result.updated
            is_change |= message.text in call.edits
            if is_change and message.id in self.final and self.undisturbed(message.id):
                rivals = [c for c in self.calls if self.last_effect(c) >= call.started]
                texts = [m.text for c in rivals for m in self.changes(c)]
                if self.final[message.id].text not in [message.text, *texts]:
                    yield f"the update to {message.text} at {call.started:.4f} is lost"

    def taken_out_by(self, call):
        """The messages that were surely stored before the call, and that it was to take out."""
        if call.kind in ("clear", "delete"):
            names = {name for other in self.calls for name in ids(other.messages)}
        elif call.kind in ("remove", "replace"):
            names = set(call.names) - set(ids(call.messages))
        else:
            return []
        return [name for name in sorted(names) if self.was_saved_before(name, call)]

    def stays_gone(self, call):
        """No later load has them, unless someone has stored them anew."""
        loads = [c for c in self.calls if c.kind == "load" and c.outcome == "ok"]
        shown = {name for c in loads if c.started > call.ended for name in ids(c.result)}
        for name in self.taken_out_by(call):
            if (name in shown or name in self.final) and not self.may_be_back(name, call):
                yield f"{name} is back after the {call.kind} at {call.started:.4f}"

    def may_be_back(self, name, removal):
        """Whether a call has stored it on purpose, or could not know that it had ever been."""
        wipes = [call for call in self.calls if call.kind in ("clear", "delete")]
        for call in self.calls:
            if name not in self.sent(call):
                continue
            if name in ids(call.messages) and call.kind in SAVES:
                is_new = name not in call.known and (
                    wipes or self.may_miss_a_mark or self.was_taken_back(name)
                )
                if call.kind in DELIBERATE or is_new:
                    # One that failed may yet take effect, if the message had gone before it.
                    is_open = call.outcome != "ok" and self.had_gone_before(name, call, removal)
                    if (self.last_effect(call) if is_open else call.ended) > removal.started:
                        return True
            if self.is_unrecognisable(call, name):
                return True
        return False

    def was_taken_back(self, name):
        return any(self.takes_back(call, name) for call in self.calls)

    def had_gone_before(self, name, call, removal):
        others = [one for one in self.calls if one is not removal and one.started < removal.ended]
        return any(self.takes_out(one, name) for one in others)

    def is_unrecognisable(self, call, name):
        """Whether it landed after a thread's delete, and nothing on the server can show that.

        It was the thread's first append, or else the thread had been begun again.
        """
        deletes = [e for c in self.calls if c.kind == "delete" for e in self.writes[c]]
        for exchange in self.writes[call]:
            rows = json.loads(exchange.request.body or "{}").get("messages", ())
            own = [row["metadata"]["scitrera"] for row in rows]
            if any(row["message_id"] == name for row in own) and any(
                call.started < delete.ended and delete.began < exchange.ended for delete in deletes
            ):
                if not own[0]["memorylayer_client_mark"]["seen"][1]:
                    return True
                stored = json.loads(exchange.reply.body).get("messages")
                is_first = stored and stored[0]["message_index"] == 0
                if not is_first and (self.skew or self.start_is_in_doubt(call)):
                    return True
        return False

    def start_is_in_doubt(self, late):
        """Whether the new thread has lost its first row, or a mark names that row's place."""
        if all(row["message_index"] for row in self.rows.values()):
            return True
        for own in self.sent_rows(late) + [r["metadata"]["scitrera"] for r in self.rows.values()]:
            mark = own["memorylayer_client_mark"]
            named = [at for _, at in mark.get("retires", {}).values()] + mark.get("place", [])[1:2]
            if 0 in named:
                return True
        return False

    def summaries_go(self, call):
        """A summary that was stored before the call does not outlive a change to what it covers."""
        changed = [*getattr(call.result, "updated", ()), *self.taken_out_by(call)]
        compacts = [c for c in self.calls if c.kind == "compact"]
        is_earlier = all(c.outcome == "ok" and c.ended < call.started for c in compacts)
        for summary in self.final.values() if is_earlier else ():
            if through := summary.meta.get("summary_through"):
                last = self.order.get(through, -1)
                for name in changed:
                    is_covered = name == through or self.order.get(name, math.inf) <= last
                    is_stored_again = any(summary.id in ids(c.messages) for c in self.calls)
                    if (
                        is_covered
                        and self.is_calm([])
                        and not (
                            is_stored_again
                            or name.startswith("summary")
                            or self.may_be_back(name, call)
                        )
                    ):
                        yield f"a summary of {name} outlived the {call.kind} at {call.started:.4f}"

    def refused(self, call):
        """It has stored nothing, and had a reason."""
        for name in ids(call.messages):
            # Another call may have stored it too, or written it again to carry a mark.
            others = [c for c in self.calls if c is not call and name in self.sent(c)]
            is_settled = not any(exchange.doubtful for exchange in self.writes[call])
            if name in self.final and name in self.sent(call) and is_settled and not others:
                yield f"{call.store} was refused at {call.started:.4f}, and yet stored {name}"
        others = [
            c for c in self.calls if c is not call and c.kind not in ("load", "save", "append")
        ]
        if call.kind in ("save", "append") and not (others or self.rolls_back):
            yield f"{call.store} was refused at {call.started:.4f} without a reason"

    def after_replace(self, call):
        new = ids(call.messages)
        old = [name for name in call.names if name not in new]
        for other in self.calls if call.outcome == "ok" and old and new else ():
            if other.kind == "replace" and other.outcome == "ok" and other.names == call.names:
                both = [*call.result.appended[:1], *other.result.appended[:1]]
                is_a_race = len(set(both)) == 2 and set(new).isdisjoint(ids(other.messages))
                if is_a_race and not any(self.was_stored_again(name) for name in old):
                    yield f"{both} both replaced {old}"
        if not self.rolls_back and any(self.undisturbed(n) and n not in self.final for n in new):
            for name in old:
                takers = [one for one in self.calls if self.takes_out(one, name)]
                if (
                    takers == [call]
                    and self.was_saved_before(name, call)
                    and name not in self.final
                ):
                    yield f"{name} went before {new} were stored"

    def was_stored_again(self, name):
        takers = [call.started for call in self.calls if self.takes_out(call, name)]
        return any(
            name in self.sent(call) and name in ids(call.messages) and call.ended > min(takers)
            for call in self.calls
        )

    def was_saved_before(self, name, call):
        saves = [one for one in self.calls if one.kind in SAVES and one.outcome == "ok"]
        saves = [one for one in saves if name not in one.result.replaced]
        return any(one.ended < call.started and name in ids(one.messages) for one in saves)

    def after_exclusive(self, call):
        if call.outcome != "ok" or not call.result.appended:
            return
        mine = set(ids(call.messages))
        for other in self.calls:
            if other.kind != "exclusive" or other.outcome != "ok" or not other.result.appended:
                continue
            theirs = set(ids(other.messages))
            both = [*call.result.appended, *other.result.appended, *self.stored_end(call)]
            apart = mine.isdisjoint(other.result.appended) and theirs.isdisjoint(
                call.result.appended
            )
            if apart and self.stored_end(call) == self.stored_end(other) and self.is_calm(both):
                yield f"{call.result.appended} and {other.result.appended} both won"

    def stored_end(self, call):
        stored = [name for name in ids(call.messages) if name not in call.result.appended]
        if call.result.misplaced:
            stored.sort(key=lambda name: self.order.get(name, -1))
        return stored[-1:]

    def is_calm(self, names):
        return not self.rolls_back and all(map(self.undisturbed, names))

    def after_load(self, call):
        if call.outcome != "ok":
            return
        seen = ids(call.result)
        if len(set(seen)) < len(seen):
            yield f"a load gave {seen}"
        if any(message.text.split("/")[1] != self.user for message in call.result):
            yield f"{self.user} loaded another user's messages"
        sure = {
            name
            for one in self.calls
            if one.kind in SAVES and one.outcome == "ok" and one.ended < call.started
            for name in ids(one.messages)
            if name not in one.result.replaced
            if name in self.final and self.undisturbed(name)
            if not self.was_on_its_way(name, call.started)
        }
        # A save that names a message as misplaced leaves its order open to another's repair.
        earlier = [c.result for c in self.calls if c.outcome == "ok" and c.ended < call.ended]
        misplaced = {name for result in earlier for name in getattr(result, "misplaced", ())}
        known = [name for name in seen if name in sure - misplaced]
        swapped = [(a, b) for a, b in combinations(known, 2) if self.order[a] > self.order[b]]
        if any(not self.was_torn(call, b, a) for a, b in swapped):
            yield f"a load at {call.started:.4f} gave {seen}; the order is {[*self.final]}"
        first = -1 if call.names == [None] else min((self.order[n] for n in known), default=1e9)
        if missing := sorted(n for n in sure if self.order[n] > first and n not in seen):
            yield f"a load at {call.started:.4f} gave {seen}, without {missing}"
