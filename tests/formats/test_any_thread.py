"""Whatever a thread holds, each format gives a history that its provider accepts."""

import copy

from hypothesis import given, settings

from memorylayer_client import TextPart
from memorylayer_client.formats import for_model, to_anthropic, to_openai, to_responses
from tests.formats.rules import check_anthropic, check_openai, check_responses
from tests.formats.threads import threads

many = settings(max_examples=150)


@many
@given(threads)
def test_chat_completions_accepts_any_thread(thread):
    check_openai(to_openai(thread))


@many
@given(threads)
def test_responses_accepts_any_thread(thread):
    check_responses(to_responses(thread))


@many
@given(threads)
def test_anthropic_accepts_any_thread(thread):
    check_anthropic(to_anthropic(thread))


@given(threads)
def test_shaping_keeps_what_was_said_in_order_and_changes_nothing_twice(thread):
    def said(messages):
        parts = [part for m in messages if m.role != "tool" for part in m.content]
        return [word for p in parts if isinstance(p, TextPart) for word in p.text.split()]

    before, shaped = copy.deepcopy(thread), for_model(thread)
    assert said(shaped) == said(thread)
    assert for_model(shaped) == shaped
    assert len({message.id for message in shaped}) == len(shaped)
    assert thread == before


@given(threads)
def test_a_thread_of_only_kept_messages_is_left_as_it_is(thread):
    assert for_model(thread, keep=lambda message: True) == thread
