import uuid

import pytest

from memorylayer_client import ChatMessage
from tests.integrations.comparison import compare

pytestmark = pytest.mark.anyio


async def play(new_store, note="returned", ours="same", said=("user: Hi",)):
    async def scenario(run):
        await new_store().save_history("t", [ChatMessage.user("Hi", id="m")])
        run.model_saw({"id": uuid.uuid4(), "time": repr(run)})
        getattr(run, note)(run.storage())

    options = {"reference": "same", "ours": lambda store: ours, "varying": ("time",)}
    return await compare(scenario, new_store=new_store, said=said, **options)


async def test_random_ids_and_varying_fields_are_no_difference(new_store):
    assert (await play(new_store)).seen()["input"] == [{"id": "<id 0>"}]


@pytest.mark.parametrize("note", ["model_saw", "streamed", "returned"])
async def test_any_other_difference_fails(new_store, note):
    with pytest.raises(AssertionError, match="got: other"):
        await play(new_store, note, ours="other")


async def test_a_thread_that_lacks_something_fails(new_store):
    with pytest.raises(AssertionError, match=r"missing \['assistant: Hello'\]"):
        await play(new_store, said=["user: Hi", "assistant: Hello"])
