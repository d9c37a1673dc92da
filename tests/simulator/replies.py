"""Schedules of streaming replies, among stops, regenerates, removals and killed workers."""

import contextlib
import random
from datetime import timedelta
from itertools import combinations, takewhile
from unittest import mock

import attrs
import trio

from memorylayer_client import ChatMessage, MemoryLayerError, TransportError
from memorylayer_client._messages import unfinished
from memorylayer_client._transcript.rows.revisions import was_loaded
from tests.simulator import checks
from tests.simulator.model import EPOCH
from tests.simulator.schedule import Call, Schedule, Worker, scaled
from tests.support import Via

# A reply's times are a hundredth of the real ones, to be near those of the model's requests.
QUICKER = {
    "_REQUESTS_A_SECOND": 450,
    "_CHECK_INTERVAL": 0.01,
    "_RENEWAL_INTERVAL": 0.03,
    "_WATCH_INTERVAL": 0.005,
    "_FIRST_SPACING": 0.0,
}
MIX = {"ask": 8, "answer": 3, "regenerate": 3, "edit": 1, "question": 1.5, "stop": 3}
REMOVING = {"clear": 0.7, "delete": 0.7, "remove": 1.5}


@attrs.define(eq=False)
class Streamed(Call):
    """`messages` is its context, `names` what it replaces, and `result` its `Reply`."""

    ending: str = ""  # How the model was to end: "well", "finish", "error", "cancel" or "kill".
    entered: float = float("inf")
    left: float = float("inf")
    tag: str = ""  # The start of each text that it writes.


class ModelError(Exception):
    pass


class Replier(Worker):
    def restart(self):
        self.store_name, self.added = f"{self.name}.{next(self.lives)}", set()
        transport, life = self.schedule.network.transport(self.store_name), self.store_name

        async def send(request):
            if life != self.store_name:
                raise TransportError("the worker has been killed", permanent=True)
            return await transport.send(request)

        self.store = self.schedule.new_store(life, self.user, Via(send))

    def name_of(self, kind):
        return f"{kind}{next(self.schedule.numbers[self.user])}"

    def question(self):
        name = self.name_of("q")
        return ChatMessage(id=name, role="user", content=f"{name}/{self.user}")

    async def context(self):
        call = await self.call("context", "load_context")
        await trio.sleep(self.chance.choice([0, 0, 0.02]))
        return call.result if call.outcome == "ok" else None

    async def do_question(self):
        new = [self.question()]
        await self.call("append", "append_messages", new, messages=new)

    async def do_stop(self):
        await self.call("stop", "stop_reply")

    async def do_remove(self):
        await self.do_load()
        if names := checks.ids(self.transcript[-1:]):
            await self.call("remove", "remove_messages", names, names=names)

    async def do_ask(self):
        if (context := await self.context()) is not None:
            await self.reply([*context, self.question()])

    async def do_answer(self):
        if (context := await self.context()) and context[-1].role == "user":
            await self.reply(context)

    async def do_regenerate(self, edits=False):
        context = await self.context() or []
        old = len(list(takewhile(lambda m: m.role != "user", reversed(context)))) + edits
        if 0 < old <= len(context):
            new = [self.question()] if edits else []
            await self.reply(context[:-old] + new, checks.ids(context[-old:]))

    async def do_edit(self):
        await self.do_regenerate(edits=True)

    async def reply(self, context, old=()):
        call = Streamed("reply", self.user, self.store_name, context, list(old))
        call.started, call.tag = trio.current_time(), f"{self.name_of('a')}/{self.user}/"
        call.ending = self.chance.choice(["well"] * 4 + ["finish", "error", "cancel", "kill"])
        self.schedule.calls.append(call)
        self.schedule.log(call.store, "REPLIES", call.tag, call.ending, checks.ids(context), old)
        with trio.CancelScope() as scope:
            try:
                async with self.store.reply("t", context, replacing=old) as call.result:
                    call.entered = trio.current_time()
                    try:
                        await self.model(call, scope)
                    finally:
                        call.left = trio.current_time()
                call.outcome = "ok"
            except ModelError as error:
                call.outcome = "unsaved" if hasattr(error, "__notes__") else "error"
            except MemoryLayerError as error:
                call.outcome = type(error).__name__
        call.ended = trio.current_time()
        self.schedule.log(call.store, "ENDS", call.tag, call.outcome, call.result)
        if call.store != self.store_name and self.chance.random() < 0.7:
            await self.reply(context, old)  # The job is delivered again.

    async def model(self, call, scope):
        if not call.names and self.chance.random() < 0.2:
            step = self.name_of("step")
            await call.result.save_step(
                [ChatMessage(id=step, role="tool", content=f"{step}/{self.user}")]
            )
        for number in range(self.chance.choice([0, 1, 3, 6])):
            await trio.sleep(self.chance.choice([0, 0.004, 0.012, 0.05]))
            await call.result.write(f"{number}" if number else call.tag)
        await trio.sleep(self.chance.choice([0, 0.01]))
        if call.ending == "finish":
            await call.result.finish([ChatMessage.assistant(f"{call.tag}whole")])
        elif call.ending == "error":
            raise ModelError
        elif call.ending in ("cancel", "kill"):
            if call.ending == "kill":
                self.restart()
            scope.cancel()
            await trio.sleep_forever()


class ReplySchedule(Schedule):
    worker = Replier

    def __init__(self, seed, edition="sqlite"):
        super().__init__(seed, edition)
        self.mix = MIX | (REMOVING if self.chance.random() < 0.5 else {})

    def run(self):
        with contextlib.ExitStack() as patches:
            patches.enter_context(scaled(QUICKER))
            patches.enter_context(mock.patch("os.urandom", random.Random(self.seed).randbytes))
            patches.enter_context(
                mock.patch.object(
                    unfinished, "now", lambda: EPOCH + timedelta(seconds=trio.current_time())
                )
            )
            return super().run()

    def history(self, user, final):
        return ReplyHistory(self, user, final)


class ReplyHistory:
    def __init__(self, schedule, user, final):
        self.user, self.final = user, final
        self.calls = [call for call in schedule.calls if call.user == user]
        self.replies = [call for call in self.calls if call.kind == "reply" and call.result]
        self.exchanges = [
            one for one in schedule.network.exchanges if one.request.authority.subject_id == user
        ]
        self.is_faultless = not any(schedule.odds.values()) and not schedule.cancels

    def problems(self):
        for message in self.final:
            if message.text and message.text.split("/")[1] != self.user:
                yield f"{self.user} has {message.text}"
        for call in self.calls:
            is_context = call.kind == "context" and call.outcome == "ok"
            if is_context and any(map(unfinished.is_draft, call.result)):
                yield f"a context at {call.started:.4f} has a draft"
        for call in self.replies:
            yield from self.kept(call)
            yield from self.stays_gone(call)
            yield from self.obeyed_a_stop(call)
            yield from self.old_answer_stays(call)
        yield from self.one_winner()

    def left_by(self, call):
        return [message for message in self.final if message.text.startswith(call.tag)]

    def may_be_gone(self, names, since):
        """Whether anyone has asked for one of these messages to go."""
        wipes = [call for call in self.calls if call.kind in ("clear", "delete")]
        late_deletes = [e for e in self.exchanges if e.request.path.endswith("/t")]
        late_deletes = [e for e in late_deletes if e.request.method == "DELETE"]
        return (
            any(call.ended > since or call.outcome != "ok" for call in wipes)
            or any(exchange.ended > since for exchange in late_deletes)
            or any(not set(names).isdisjoint(call.names) for call in self.calls)
        )

    def kept(self, call):
        """What it says that it has left is there, once, with all the text and the right status."""
        reply, left = call.result, self.left_by(call)
        if len(left) > 1:
            yield f"{call.tag} is there twice"
        if call.outcome == "ok" and not (reply.stopped or reply.messages) and reply.text:
            yield f"{call.tag} has ended well, and left nothing"
        names = [reply.id, *checks.ids(reply.messages + call.messages[-1:])]
        if self.may_be_gone(names, call.started):
            return
        stored = {message.id: message for message in self.final}
        if lost := [m.id for m in reply.messages if m.id not in stored]:
            yield f"{call.tag} has stored {lost}, which are lost"
        for message in [m for m in reply.messages if not m.id.startswith("step")]:
            status = {"error": "failed", "cancel": "cancelled"}.get(call.ending)
            status = "failed" if call.outcome.endswith("Error") else status  # Its `finish` has.
            status = "stopped" if reply.stopped else status
            text = f"{call.tag}whole" if call.ending == "finish" and not status else reply.text
            if reply.stopped and self.gave_up_on_whole_messages(reply.id):
                text = text[: len(message.text)]  # The stop's own row stays, to refuse those.
            if (message.text, message.meta.get("reply_status")) != (text, status):
                yield f"{call.tag} has left {message}, for {text!r} and {status}"
            if stored.get(message.id) != message:
                yield f"{call.tag} has left {message}, and the thread has {stored.get(message.id)}"
        is_saved = call.outcome in ("ok", "error") and not reply.stopped
        is_open = reply.id in stored and "reply_writer" in stored[reply.id].meta
        if is_saved and is_open and sum(c.result.id == reply.id for c in self.replies) == 1:
            yield f"{call.tag} has left a draft"
        had_text_to_keep = self.is_faultless and call.ending != "kill" and reply.text
        if had_text_to_keep and not (reply.messages or call.names):
            yield f"the text of {call.tag} is lost"

    def gave_up_on_whole_messages(self, name):
        return any(
            exchange.doubtful and f'"retires":{{"{name}"'.encode() in exchange.request.body
            for exchange in self.exchanges
        )

    def stays_gone(self, call):
        for other in self.calls if self.left_by(call) else ():
            is_wipe = other.kind in ("clear", "delete")
            is_removal = other.kind == "remove" and self.left_by(call)[0].id in other.names
            if (is_wipe or is_removal) and other.outcome == "ok" and call.entered < other.started:
                yield f"{call.tag} has outlived the {other.kind} at {other.started:.4f}"

    def obeyed_a_stop(self, call):
        for stop in self.calls:
            is_within = call.entered < stop.started and stop.ended < call.left
            if stop.kind == "stop" and stop.outcome == "ok" and is_within:
                if not stop.result:
                    continue
                statuses = [message.meta.get("reply_status") for message in self.left_by(call)]
                if statuses not in ([], ["stopped"]):
                    yield f"{call.tag} is {statuses} after the stop at {stop.started:.4f}"

    def old_answer_stays(self, call):
        """It goes exactly if the reply has something to show in its stead."""
        stored = set(checks.ids(self.final))
        if self.left_by(call) and not stored.isdisjoint(call.names):
            yield f"{call.tag} stands beside {call.names}"
        rivals = [one for one in self.calls if one is not call and set(one.names) & set(call.names)]
        is_an_edit = any(not was_loaded(message) for message in call.messages)
        has_spoken = call.result.text or call.ending == "finish"
        may_go = rivals or is_an_edit or has_spoken or self.may_be_gone([], 0)
        if not (may_go or stored.issuperset(call.names)):
            yield f"{call.tag} said nothing, and {call.names} have gone"

    def one_winner(self):
        """No two replies that are there went on from the same stored message."""
        for a, b in combinations(filter(self.left_by, self.replies), 2):
            ends = [[m.id for m in call.messages if was_loaded(m)][-1:] for call in (a, b)]
            drafts = any(unfinished.is_draft(self.left_by(call)[0]) for call in (a, b))
            if ends[0] == ends[1] and not drafts:
                yield f"{a.tag} and {b.tag} both follow {ends[0]}"
