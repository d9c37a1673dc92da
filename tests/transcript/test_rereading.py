import attrs
import pytest

from tests.support import Meter, numbered, strand_rows

pytestmark = pytest.mark.anyio


async def test_a_reload_reads_only_what_is_new(new_store, store, transport):
    meter, messages = Meter(transport), numbered(51)
    reader = new_store(meter)
    await store.save_history("t", messages[:50])
    assert await reader.reload_history("t") == messages[:50]
    whole = meter.bytes
    meter.reset()
    await store.save_history("t", messages)
    assert await reader.reload_history("t") == messages
    assert (len(meter.requests), meter.bytes < whole / 20) == (1, True)


async def test_a_reload_gives_what_a_load_does_after_every_kind_of_change(new_store, store, raw):
    async def swap():
        await store.remove_messages("t", ["m3"])
        await store.append_messages("t", numbered(1, "x"))

    async def overlap():
        strand_rows(raw, "t", ["s1", "s2"])

    async def refill():
        await store.delete_thread("t")
        await store.append_messages("t", numbered(9, text="other"))

    reader, messages = new_store(), numbered(9)
    for change in (
        lambda: store.save_history("t", messages),
        refill,
        lambda: store.remove_messages("t", ["m1"]),
        swap,
        lambda: store.update_message("t", attrs.evolve(messages[1], content="Edited")),
        lambda: store.replace_messages("t", ["m9"], numbered(2, "r")),
        overlap,
        lambda: store.append_messages("t", numbered(1, "y")),
        lambda: store.delete_history("t"),
        lambda: store.delete_thread("t"),
    ):
        await change()
        assert await reader.reload_history("t") == await store.load_history("t", window=None)
