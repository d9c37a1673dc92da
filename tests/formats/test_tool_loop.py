import pytest
from openai import AsyncOpenAI

from examples.tool_loop import answer, find_order, scripted_endpoint
from memorylayer_client import ChatMessage
from tests.integrations.comparison import transcript
from tests.support import Killed, gather

pytestmark = pytest.mark.anyio


@pytest.fixture
async def worker(new_store):
    """Runs one job, on a Store of its own."""

    def work(number, **options):
        question = ChatMessage.user(f"Where is order {number}?", id=f"job-{number}")
        return answer(new_store(), client, "t", question, **options)

    with scripted_endpoint() as url:
        async with AsyncOpenAI(base_url=url, api_key="unused") as client:
            yield work


def exchange(number):
    return [
        f"user: Where is order {number}?",
        "assistant: find_order()",
        f"tool: {find_order(number)}",
        f"assistant: Order {number} has shipped.",
    ]


async def test_a_job_goes_on_after_a_kill_between_call_and_result(worker, store):
    def die(number):
        raise Killed

    with pytest.raises(Killed):
        await worker(1, tool=die)
    assert await transcript(store) == exchange(1)[:2]
    assert await worker(1) == "Order 1 has shipped."
    assert await transcript(store) == exchange(1)


async def test_a_redelivered_job_gets_its_answer_and_stores_nothing(worker, store):
    answers = [await worker(number) for number in (1, 2, 1)]
    assert answers == [f"Order {number} has shipped." for number in (1, 2, 1)]
    assert await transcript(store) == exchange(1) + exchange(2)


async def test_workers_that_race_on_one_job_store_it_once(worker, store):
    assert await gather(*[worker(1) for _ in range(4)]) == ["Order 1 has shipped."] * 4
    assert await transcript(store) == exchange(1)


async def test_workers_with_different_jobs_take_turns(worker, store):
    assert await gather(worker(1), worker(2)) == ["Order 1 has shipped.", "Order 2 has shipped."]
    assert await transcript(store) in (exchange(1) + exchange(2), exchange(2) + exchange(1))


async def test_a_job_redelivered_after_a_summary_ends_and_stores_nothing(worker, store):
    for number in (1, 2):
        await worker(number)
    await store.compact("t", "Order 1 shipped", through=(await store.load_history("t"))[3].id)
    with pytest.raises(LookupError, match="job-1"):
        await worker(1)
    assert len(await transcript(store)) == 9
