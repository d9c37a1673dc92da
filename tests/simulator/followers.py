"""Followers in a schedule. Each applies its events to a plain dict, which must end as a load."""

import trio

from memorylayer_client import MessageAdded


class Followers:
    def __init__(self, schedule):
        self.schedule, self.shown = schedule, []

    def start(self, nursery):
        chance = self.schedule.chance
        for number in range(0 if "update" in self.schedule.mix else chance.choice([0, 1, 2])):
            user, shown = chance.choice(self.schedule.users), {}
            self.shown.append((user, shown))
            store = self.schedule.new_store(f"follower{number}", user, window=None)
            nursery.start_soon(self._follow, store, shown, chance.uniform(0, 0.05))

    async def _follow(self, store, shown, delay):
        await trio.sleep(delay)
        async for event in store.follow("t", interval=0.01, max_interval=0.04):
            if isinstance(event, MessageAdded):
                shown[event.message.id] = event.message.text
            else:
                del shown[event.message_id]

    async def check(self, loaded):
        """`loaded` maps each user to the whole of their thread, which no longer changes."""
        for _ in range(8 if self.shown else 0):
            await trio.sleep(0.05 if _ < 4 else 1)
            if not (wrong := [(u, s) for u, s in self.shown if s != _texts(loaded[u])]):
                return []
        return [f"a follower of {u} shows {s}" for u, s in wrong] if self.shown else []


def _texts(messages):
    return {message.id: message.text for message in messages}
