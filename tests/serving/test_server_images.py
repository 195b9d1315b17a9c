"""Images in requests to `macft serve`, which takes them as data URLs only."""

import json

import pytest
from PIL import Image

import macft
from macft.serving import guard, schemas
from tests.serving.test_server import serving
from tests.support import oracle
from tests.support.pictures import data_url, text
from tests.support.samples import user
from tests.support.tiny_vision import picture

pytestmark = pytest.mark.slow


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_vision_model):
    folder = tmp_path_factory.mktemp("served")
    oracle.saved(oracle.random_source(tiny_vision_model()), folder / "chat")
    oracle.saved(oracle.random_source(tiny_vision_model(), labels=["sea", "sky"]), folder / "labels")
    picture(0).save(folder / "0.png")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MACFT_CACHE", str(folder / "cache"))
        patch.setenv("NO_PROXY", "127.0.0.1")
        with serving(folder / "chat", folder / "labels") as running_server:
            yield running_server


def test_each_image_gets_its_own_answer_though_the_tokens_are_equal(server, folder):
    images = [picture(0), picture(1), picture(0), picture(2, 1500, 900)]
    assert len(data_url(images[-1])) > guard.MAX_BODY_BYTES
    answers = []
    for image in images:
        messages = [user([image_part(data_url(image)), text("What?")])]
        response = server.client.chat.completions.create(model="chat", messages=messages, max_tokens=8)
        answers.append(response.choices[0].message.content)
    with macft.load(folder / "chat") as model:
        expected = model.generate_all(["What?"] * 4, images=images, max_tokens=8)
    assert [answer.strip() for answer in answers] == [answer.strip() for answer in expected]
    assert answers[0] != answers[1]


def test_a_classifier_takes_an_image_with_a_text_or_alone(server, folder):
    first, second = data_url(picture(0)), data_url(picture(1))
    inputs = [first, {"image": [first, second], "text": "Two."}, str(folder / "0.png")]
    results = server.http.post("/classify", json={"model": "labels", "input": inputs}).json()["data"]
    rows = [{"image": first}, {"image": [first, second], "text": "Two."}, {"text": str(folder / "0.png")}]
    with macft.load(folder / "labels") as model:
        for result, expected in zip(results, model.predict(rows), strict=True):
            assert result["scores"] == pytest.approx(expected["scores"], abs=1e-4)


def test_nothing_but_a_sound_data_url_is_read(server, folder):
    def refusal(route, **body):
        response = server.http.post(route, json=body)
        assert response.status_code == 400, response.text
        return response.json()["error"]["message"]

    path = folder / "0.png"
    for url in (str(path), path.as_uri(), str(server.http.base_url.join("models"))):
        assert "data URL" in refusal("/chat/completions", model="chat", messages=[user([image_part(url)])])
        assert "data URL" in refusal("/chat/completions", model="chat", messages=[user("Hi") | {"images": [url]}])
        assert "data URL" in refusal("/classify", model="labels", input={"image": url})
    sound = data_url(picture(0))
    assert "damaged" in refusal("/chat/completions", model="chat", messages=[user([image_part(sound[:2002])])])
    too_many = [user([image_part(sound)] * (schemas.MAX_IMAGES + 1))]
    assert "up to 32 images" in refusal("/chat/completions", model="chat", messages=too_many)
    # These files are cut short after their headers, so decoding any of them would call it damaged.
    huge = [data_url(Image.new("1", (6000, 6000)))[:202]] * 3
    messages = [user([image_part(url) for url in huge])]
    assert "these have 108,000,000" in refusal("/chat/completions", model="chat", messages=messages)
    assert "these have 108,000,000" in refusal("/classify", model="labels", input=[huge[0], {"image": huge[1:]}])
    assert "damaged" in refusal("/classify", model="labels", input=huge[:2])
    body = json.dumps({"model": "chat", "messages": [user("a" * guard.MAX_BODY_BYTES_WITH_IMAGES)]})
    assert server.http.post("/chat/completions", content=body).status_code == 413
