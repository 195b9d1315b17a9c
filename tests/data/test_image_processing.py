"""An image's tokens and pixels, against transformers' processors, and photos as phones and scanners save them."""

import json
import shutil
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import transformers
from PIL import ExifTags, Image, ImageOps

from macft import MacftError
from macft.data.images import decoding, files
from macft.data.images.files import BadImage
from macft.data.images.reader import ImageReader
from macft.data.images.record import is_image_key
from macft.models.base import open_model
from tests.support import templates, tiny_vision
from tests.support.pictures import IMAGE, encoded, pixels_of, read_dataset, sequences_of, text, trained_texts
from tests.support.samples import assistant, user
from tests.support.tiny_vision import picture

KINDS = ["idefics3", "qwen3_vl", "gemma3", "gemma4"]
# The name of what counts an image's tokens in each processor's output, and that count.
TOKEN_COUNTS = {
    "idefics3": lambda inputs: 4 * inputs["pixel_values"].shape[1],
    "qwen3_vl": lambda inputs: inputs["image_grid_thw"].prod() // 4,
    "gemma3": lambda inputs: 9 * len(inputs["pixel_values"]),
    "gemma4": lambda inputs: (inputs["image_position_ids"][0, :, 0] >= 0).sum() // 4,
}


@pytest.mark.slow_except("idefics3")
@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_tokens_and_pixels_are_those_of_transformers(family, tiny_vision_model):
    folder = tiny_vision_model(family)
    images = [picture(0, 40, 24), picture(1, 9, 31), picture(2, 16, 16)]
    messages = [
        # macft gives a template a text as a text, and Gemma 4's adds a space to a system prompt that is a list.
        {"role": "system", "content": "Be brief." if family == "gemma4" else [text("Be brief.")]},
        user([IMAGE, text("Is this\n"), IMAGE, text(" the same?")]),
        assistant([text("No.")]),
        user([text("And this?"), IMAGE]),
        assistant([text("Yes.")]),
    ]
    dataset = read_dataset(folder, [{"messages": messages, "images": images}])
    sequence = sequences_of(dataset.train)[-1]
    processor = tiny_vision.reference_processor(folder)
    rendered = processor.apply_chat_template(messages)
    expected = processor(text=[rendered], images=[images], add_special_tokens=False)["input_ids"][0]

    assert sequence.ids == list(expected)[: len(sequence.ids)]
    assert not processor.tokenizer.decode(expected[len(sequence.ids) :]).strip()
    assert trained_texts(dataset)[-1].endswith("Yes.")
    is_placeholder = np.array(sequence.ids) == open_model(str(folder)).spec.vision.image_token_id
    assert np.array_equal(is_image_key(np.array(sequence.prefix_keys)), is_placeholder)
    assert np.array(sequence.prefix_keys)[is_placeholder].tolist() == [k for i in sequence.images for k in i.keys]
    for record, image in zip(sequence.images, images, strict=True):
        reference = processor.image_processor(images=[image], return_tensors="np")
        for name, values in record.pixel_inputs().items():
            assert np.array_equal(values, reference[name]), name


@pytest.mark.slow_except("idefics3")
@pytest.mark.parametrize("family", KINDS)
def test_the_tokens_counted_from_a_size_are_those_that_the_pixels_give(family, tiny_vision_model):
    model = open_model(str(tiny_vision_model(family)))
    sizes = [(1, 1), (16, 17), (32, 16), (3, 90), *np.random.default_rng(0).integers(4, 130, (25, 2)).tolist()]
    for image_size in ("auto", 16, 27, 60):
        reader = ImageReader(model, image_size)
        for width, height in sizes:
            record = reader.read(picture(0, width, height), None)
            assert record.token_count == TOKEN_COUNTS[family](record.pixel_inputs()), (image_size, width, height)
            assert reader.processor.text(record).count(reader.processor.token) == record.token_count
            if image_size != "auto" and family in ("qwen3_vl", "gemma4"):
                assert max(record.grid) * 8 <= image_size


def test_image_size_is_the_longest_edge_of_transformers_and_is_part_of_the_digest(tiny_vision_model):
    folder = tiny_vision_model()
    model = open_model(str(folder))
    image = picture(0)
    usual, small = [ImageReader(model, size).read(image, None) for size in ("auto", 16)]
    processor = tiny_vision.reference_processor(folder).image_processor
    assert np.array_equal(pixels_of(small), processor([image], size={"longest_edge": 16})["pixel_values"])
    assert (usual.token_count, small.token_count) == (20, 4)
    assert usual.digest != small.digest
    for size, phrase in ((4, "at least 8"), (200, "at most 96")):
        with pytest.raises(MacftError, match=phrase):
            ImageReader(model, size).read(image, None)


@pytest.mark.slow_except("idefics3")
@pytest.mark.parametrize("family", KINDS)
def test_a_template_that_knows_no_images_gets_the_models_markers(family, tiny_vision_model):
    rows = [{"prompt": "What?", "completion": "Noise.", "image": picture(0)}]
    by_model, plain = [
        sequences_of(read_dataset(tiny_vision_model(family), rows, data__chat_template=name).train)[0]
        for name in ("model", "plain")
    ]

    def with_markers(sequence):
        (span,) = sequence.image_spans()
        return sequence.prefix_keys[span.start - 1 : span.stop + 1]

    assert with_markers(plain) == with_markers(by_model)


def test_a_template_that_drops_an_image_is_refused(tiny_vision_model, tmp_path):
    source = templates.template_text("smolvlm").replace("'<image>'", "'<image>' if message.role == 'user' else ''")
    (tmp_path / "users.jinja").write_text(source)
    messages = [{"role": "system", "content": [IMAGE]}, user("What?"), assistant("Noise.")]
    with pytest.raises(MacftError, match=r"line 1: the chat template \(users.jinja\) drops an image"):
        read_dataset(
            tiny_vision_model(), [{"messages": messages, "image": picture(0)}], data__chat_template="users.jinja"
        )


def test_a_template_that_only_the_processor_has_is_used(tiny_vision_model, tmp_path):
    folder = shutil.copytree(tiny_vision_model(), tmp_path / "older-instruct")
    (folder / "chat_template.json").write_text(
        json.dumps({"chat_template": (folder / "chat_template.jinja").read_text()})
    )
    (folder / "chat_template.jinja").unlink()
    rows = [{"prompt": "What?", "completion": "Noise.", "image": picture(0)}]
    assert read_dataset(folder, rows).train.fingerprint() == read_dataset(tiny_vision_model(), rows).train.fingerprint()


@pytest.mark.hub
def test_smolvlm_reads_a_photo_as_its_own_processor_does():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor = transformers.AutoProcessor.from_pretrained(name)
    images = [picture(0, 400, 300), picture(1, 8, 8)]
    messages = [
        user([IMAGE, text("This?")]),
        assistant([text("No.")]),
        user([text("Or "), IMAGE]),
        assistant([text("Yes.")]),
    ]
    for size, options in (("auto", {}), (512, {"size": {"longest_edge": 512}})):
        (sequence,) = sequences_of(
            read_dataset(name, [{"messages": messages, "images": images}], data__image_size=size).train
        )
        expected = processor(
            text=processor.apply_chat_template(messages), images=images, return_tensors="np", **options
        )
        assert sequence.ids == expected["input_ids"][0, :-1].tolist()
        assert np.array_equal(
            np.concatenate([pixels_of(image) for image in sequence.images], 1), expected["pixel_values"]
        )
        assert sequence.images[0].token_count == (13 * 64 if size == "auto" else 64)


def test_a_marker_that_a_user_types_stays_text(tiny_vision_model):
    messages = [user([IMAGE, text("What does <image> mean?")]), assistant("An <image>.")]
    dataset = read_dataset(tiny_vision_model(), [{"messages": messages, "image": picture(0)}])
    (sequence,) = sequences_of(dataset.train)
    assert sequence.ids.count(dataset.reader.model.spec.vision.image_token_id) == sequence.images[0].token_count
    assert trained_texts(dataset) == ["An <image>."]


def smooth(width=48, height=32):
    """Returns a picture that lossy formats keep well, and in which no side looks like another."""
    rows, columns = np.mgrid[:height, :width]
    return Image.fromarray(np.stack([columns * 5, rows * 7, 255 - columns * 2 - rows * 3], -1).astype(np.uint8))


def difference(content, expected):
    decoded = decoding.decode("x", content)
    assert decoding.inspect("x", content)[:2] == (expected.height, expected.width)
    assert decoded.mode == "RGB"
    return np.abs(np.asarray(decoded, float) - np.asarray(expected, float)).mean()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_a_photo_is_turned_as_its_exif_says(kind):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        tagged = smooth()
        tagged.info["exif"] = exif.tobytes()
        content = (
            encoded(smooth(), kind, exif=exif, quality=95) if kind != "TIFF" else encoded(smooth(), kind, exif=exif)
        )
        assert difference(content, ImageOps.exif_transpose(tagged)) < 3, orientation


def test_a_heic_photo_is_turned_once_and_pillow_is_left_as_it_was(tmp_path):
    Image.init()
    formats = set(Image.OPEN)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    heif = pillow_heif.from_bytes("RGB", (96, 64), smooth().resize((96, 64)).tobytes())
    heif.save(tmp_path / "a.heic", quality=95, exif=exif.tobytes())
    upright = smooth().resize((96, 64)).transpose(Image.Transpose.ROTATE_270)
    assert difference((tmp_path / "a.heic").read_bytes(), upright) < 4
    assert set(Image.OPEN) == formats


def test_other_colour_modes_look_as_a_viewer_shows_them():
    grey = smooth().convert("L")
    assert difference(encoded(smooth().convert("CMYK"), "JPEG", quality=95), smooth()) < 3
    assert difference(encoded(Image.fromarray(np.asarray(grey, np.uint16) * 257)), grey.convert("RGB")) == 0

    ink = Image.new("RGBA", (4, 4), (0, 0, 0, 0))
    ink.putpixel((1, 1), (0, 0, 0, 255))
    on_white = Image.new("RGB", (4, 4), "white")
    on_white.putpixel((1, 1), (0, 0, 0))
    for content in (encoded(ink), encoded(ink.convert("LA")), encoded(ink, "GIF")):
        assert difference(content, on_white) == 0


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP"])
def test_a_file_that_was_cut_short_is_found_without_preprocessing(kind):
    content = encoded(picture(0, 200, 200), kind)
    with pytest.raises(BadImage, match="x is"):
        decoding.inspect("x", content[: len(content) * 3 // 4])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 10_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    content = encoded(picture(0))
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    content = content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
    with pytest.raises(BadImage, match="limit of 80,000,000 pixels"):
        decoding.inspect("x", content)


def test_too_large_a_file_is_refused_unread(tmp_path):
    with (tmp_path / "a.png").open("wb") as file:
        file.truncate(files.MAX_IMAGE_BYTES + 1)
    with pytest.raises(BadImage, match="over the limit of 64"):
        files.open_path(tmp_path / "a.png")
