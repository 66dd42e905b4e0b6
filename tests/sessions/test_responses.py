"""Stored responses, through the openai package."""

import openai
import pytest

from tests.api.clients import stats
from tests.sessions.gateways import user
from tests.support.mesh import wait_until


@pytest.fixture
def responses(front):
    with openai.OpenAI(base_url=f"{front.url}/v1", api_key="none", max_retries=0) as client:
        yield client.responses


@pytest.mark.parametrize("stream", [False, True])
def test_a_stored_response_is_the_one_that_was_sent(responses, stream):
    sent = responses.create(model="default", input="a", top_logprobs=2, stream=stream)
    if stream:
        sent = list(sent)[-1].response
    assert sent.store
    assert sent.output[0].content[0].logprobs
    assert responses.retrieve(sent.id) == sent
    responses.delete(sent.id)
    for call in responses.retrieve, responses.delete:
        with pytest.raises(openai.NotFoundError, match="there is no response"):
            call(sent.id)


def test_messages_carry_over_and_instructions_do_not(responses, client):
    first = responses.create(model="default", input="one", instructions="Old.")
    second = responses.create(model="default", input="two", previous_response_id=first.id)
    responses.delete(first.id)
    messages = [{"role": "system", "content": "New."}]
    for text, answer in ("one", first), ("two", second):
        messages += [*user(text), {"role": "assistant", "content": answer.output_text}]
    ids = client.tokenize(messages + user("three"))
    third = responses.create(
        model="default",
        input="three",
        instructions="New.",
        previous_response_id=second.id,
        max_output_tokens=len(ids),
        store=False,
        extra_body={"ignore_eos": True},
    )
    assert third.output_text == client.detokenize(ids)
    assert (third.previous_response_id, third.store) == (second.id, False)
    with pytest.raises(openai.NotFoundError, match="there is no response"):
        responses.create(model="default", input="a", previous_response_id=third.id)


def test_an_abandoned_response_is_not_stored(front, responses):
    endless = {"max_output_tokens": 4000, "extra_body": {"ignore_eos": True}}
    with responses.create(model="default", input="a", stream=True, **endless) as stream:
        id = next(stream).response.id
    wait_until(lambda: not stats(front)["running"])
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(id)


def test_what_is_not_offered_is_named(responses):
    id = responses.create(model="default", input="a").id
    with pytest.raises(openai.BadRequestError, match="stream is not supported"):
        responses.retrieve(id, stream=True)
    with pytest.raises(openai.NotFoundError, match="input_items"):
        responses.input_items.list(id)
