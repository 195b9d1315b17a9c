"""The ways in which clients say that they do not want a feature."""

import json

import pytest

from macft.serving.errors import ApiError
from macft.serving.schemas import ChatBody


def samplings_of(**keys):
    body = {"model": "base", "messages": [{"role": "user", "content": "Hi"}], **keys}
    return ChatBody.parse(json.dumps(body).encode()).samplings()


@pytest.mark.parametrize(
    "keys",
    [
        {"response_format": {}, "logit_bias": {}, "chat_template_kwargs": {}},
        {"response_format": {"type": "text"}, "logit_bias": [], "reasoning_effort": None},
        {"logprobs": 0, "top_logprobs": False},
        {"logprobs": False, "top_logprobs": 0},
        {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1, "min_p": 0},
    ],
)
def test_an_empty_or_neutral_value_asks_for_nothing(keys):
    assert samplings_of(**keys) == samplings_of()


def test_a_schema_without_a_type_is_not_ignored():
    with pytest.raises(ApiError):
        samplings_of(response_format={"json_schema": {"schema": {"type": "object"}}})
