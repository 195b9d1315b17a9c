"""Images from the data to the server: on the simulated Mac, which has no torch, and with torch alone."""

from pathlib import Path

import pillow_heif
import pytest

from tests.installs.test_every_command import install, stand_in_hub  # noqa: F401
from tests.support.pictures import data_url, save_pictures
from tests.support.samples import write_rows

pytestmark = pytest.mark.slow
SETTINGS = ["output=run", "data.valid=0.25", "lora.rank=4", "train.steps=3", "train.batch_size=4"]


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_5", "gemma3", "gemma4"])
def test_a_table_of_photos_is_trained_on_and_answered(family, install, tiny_vision_model):  # noqa: F811
    images = save_pictures(Path("photos"), 8)
    pillow_heif.from_pillow(images[0].resize((64, 64))).save("photos/0.heic")
    rows = [{"image": f"photos/{number}.png", "question": "Which?", "answer": f"{number % 2}"} for number in range(8)]
    write_rows(Path("rows.jsonl"), [rows[0] | {"image": "photos/0.heic"}, *rows[1:]])
    words = [f"model={tiny_vision_model(family)}", "data.train=rows.jsonl", "data.image_size=24", *SETTINGS]

    assert install("data", *words, "--json").json["images"]["distinct"] == 8
    trained = install("train", *words, "--json").json
    assert "data:image/jpeg" in Path("run/report.html").read_text()
    evaluated = install("eval", "run", "--json").json
    assert evaluated["loss"] == pytest.approx(trained["metrics"]["valid_loss"], rel=0.02)
    answer = install("generate", "run", "Which?", "--image", "photos/0.heic", "--max-tokens", 3, "--json").json
    assert answer["finish_reason"]
    to = {"smolvlm": "gguf", "qwen3_5": "mlx"}.get(family, "hf")
    assert install("export", "run", "--to", to, "--out", "out", "--json").json["check"]["image_gap"] < 0.02


def test_embedded_images_are_classified(install, tiny_vision_model):  # noqa: F811
    images = save_pictures(Path("photos"), 8)
    rows = [{"image": data_url(image), "label": f"{image.width} wide"} for image in images]
    write_rows(Path("rows.jsonl"), rows)
    assert install("train", f"model={tiny_vision_model()}", "data.train=rows.jsonl", *SETTINGS).status == 0
    by_source = [install("predict", "run", source, "--json").json["predictions"] for source in ("rows.jsonl", "photos")]
    assert by_source[0] == by_source[1]
