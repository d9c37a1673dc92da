import uuid

import anyio.from_thread
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from memorylayer_client import ChatMessage, HttpTransport, Store
from memorylayer_client.testing import FaultyTransport
from tests.support import QUICK, ids, is_write

counts = st.integers(0, 4)


@pytest.fixture
def portal():
    with anyio.from_thread.start_blocking_portal() as started:
        yield started


def test_a_store_behaves_as_a_plain_list(server, workspace, portal):
    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.thread, self.model, self.removed = uuid.uuid4().hex, [], []
            self.restart(seed=0, verify=False)

        def fresh(self, count):
            return [ChatMessage.user("same text") for _ in range(count)]

        @rule(seed=st.integers(0, 99), verify=st.booleans())
        def restart(self, seed, verify):
            faulty = FaultyTransport(
                transport, drop=0.15, lose_reply=0.15, when=is_write, seed=seed
            )
            self.store = Store(faulty, workspace=workspace, retry=QUICK, verify=verify)

        @rule(count=counts, start=st.integers(0, 8), is_stale=st.booleans())
        def save(self, count, start, is_stale):
            new, held = self.fresh(count), self.model[start:]
            stale = self.removed[-1:] if is_stale and held else []
            result = portal.call(self.store.save_history, self.thread, held + stale + new)
            assert result.replaced == tuple(ids(stale))
            # Rows that another writer's refused batch left behind cannot be told from our own.
            assert result.appended[len(result.appended) - len(new) :] == tuple(ids(new))
            assert result.changed == ()
            self.model += new

        @rule(count=counts, repeats=counts, by_another=st.booleans())
        def append(self, count, repeats, by_another):
            store, new = (
                Store(transport, workspace=workspace) if by_another else self.store,
                self.fresh(count),
            )
            portal.call(store.append_messages, self.thread, new + self.model[:repeats])
            self.model += new

        @rule(position=st.integers(0, 20))
        def remove(self, position):
            doomed = self.model[position % max(len(self.model), 1) :][:1]
            names = [message.id for message in doomed]
            assert portal.call(self.store.remove_messages, self.thread, names) == names
            self.model = [message for message in self.model if message not in doomed]
            self.removed += doomed

        @rule(method=st.sampled_from(["delete_history", "delete_thread"]))
        def clear(self, method):
            portal.call(getattr(self.store, method), self.thread)
            self.removed, self.model = [], []

        @rule()
        def append_a_removed_one(self):
            again = [self.removed.pop() for _ in self.removed[:1]]
            portal.call(self.store.append_messages, self.thread, again)
            self.model += again

        @rule(window=st.integers(1, 6))
        def load(self, window):
            loaded = portal.call(lambda: self.store.load_history(self.thread, window=window))
            assert loaded == self.model[-window:]

        def teardown(self):
            assert portal.call(self.store.messages(self.thread, page_size=3).collect) == self.model

    with portal.wrap_async_context_manager(HttpTransport(server.url)) as transport:
        run_state_machine_as_test(
            Machine,
            settings=settings(max_examples=30, stateful_step_count=25, phases=[Phase.generate]),
        )
