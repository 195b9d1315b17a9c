"""Tokenizers that transformers loads wrongly, or otherwise than with another set of packages installed."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

import macft
from macft.models.base import open_model
from tests.support import runs, tiny
from tests.support.damage import edit_json

FIRST_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def large_tokenizer(*, specials_first):
    """transformers looks at Mistral's pattern only past 100,000 tokens."""
    specials = ["<s>", "<pad>", "</s>"]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"filler{number}" for number in range(100_000))]
    pieces = specials + pieces if specials_first else pieces + specials
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(FIRST_PATTERN), "isolated"), as_bytes])
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def words(tokenizer, text):
    return [word for word, _ in tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)]


@pytest.mark.slow
@pytest.mark.parametrize(("is_tekken", "expected"), [(True, ["'The", "Ġi", "Phone"]), (False, ["'T", "he", "ĠiPhone"])])
def test_only_a_tekken_tokenizer_gets_mistrals_pattern(is_tekken, expected, tiny_model, capsys):
    folder = shutil.copytree(tiny_model("mistral"), Path("model"))
    large_tokenizer(specials_first=is_tekken).save_pretrained(folder)
    edit_json(folder / "config.json", transformers_version="4.50.0")
    tokenizer = open_model("model").tokenizer
    assert words(tokenizer.library, "'The iPhone") == expected and "regex" not in capsys.readouterr().err
    tokenizer.save(Path("adapter"), None)
    assert words(transformers.AutoTokenizer.from_pretrained("adapter"), "'The iPhone") == expected


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("mistral_common"), reason="mistral-common is not installed")
def test_a_tekken_json_changes_nothing_where_mistral_common_is_installed(tiny_model):
    folder = shutil.copytree(tiny_model("mistral"), Path("model"))
    expected = macft.load(folder).generate("Hello", max_tokens=4)
    shutil.copy(next(Path(find_spec("mistral_common").origin).parent.glob("data/tekken*")), folder / "tekken.json")
    assert type(transformers.AutoTokenizer.from_pretrained(folder)).__name__ == "MistralCommonBackend"
    assert macft.load(folder).generate("Hello", max_tokens=4) == expected


def test_deepseeks_llama_tokenizer_keeps_its_spaces_or_is_refused(llama, monkeypatch):
    folder = shutil.copytree(llama, Path("model"))
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    assert open_model("model").tokenizer.encode(["a b c"]) == open_model(str(llama)).tokenizer.encode(["a b c"])
    # As transformers did before 5.24, which took the file at its word.
    monkeypatch.setattr(
        transformers.AutoTokenizer,
        "from_pretrained",
        lambda path, **_: transformers.LlamaTokenizer.from_pretrained(path),
    )
    with pytest.raises(macft.MacftError, match="would corrupt the data"):
        open_model("model").tokenizer  # noqa: B018


def test_a_vocabulary_that_cannot_spell_english_is_taken(tmp_path):
    pieces = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *"ACGT"]
    tokenizer = transformers.BertTokenizer(vocab={piece: n for n, piece in enumerate(pieces)}, do_lower_case=False)
    folder = tiny.make_model(tmp_path / "dna", "bert", tokenizer=tokenizer)
    assert open_model(str(folder)).tokenizer.encode(["G A T"]) == [[7, 5, 8]]


def test_the_command_passes_on_transformers_warning_about_a_config(llama, chats):
    folder = shutil.copytree(llama, Path("model").absolute())
    edit_json(folder / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 500.0, "factor": 4.0})
    outcome = runs.macft_cli("data", f"model={folder}", f"data.train={chats}")
    assert outcome.status == 0 and outcome.err.count("transformers warns") == 1 and "factor" in outcome.err


def test_many_new_tokens_are_added_in_one_call(llama, monkeypatch):
    """Each call builds the matcher of all added tokens anew."""
    tokenizer = open_model(str(llama)).tokenizer
    calls = []
    add = tokenizer.library.add_tokens
    monkeypatch.setattr(tokenizer.library, "add_tokens", lambda tokens: calls.append(add(tokens)))
    tokenizer.add([(f"<new {n}>", False) for n in range(4096)])
    assert calls == [4096]


def test_a_failed_write_is_an_os_error_and_no_other_fault_passes_for_one(llama, monkeypatch):
    tokenizer = open_model(str(llama)).tokenizer
    Path("adapter/tokenizer.json").mkdir(parents=True)  # The tokenizers library cannot write a file in its place.
    with pytest.raises(OSError, match="directory"):
        tokenizer.save(Path("adapter"), None)

    def faulty_save(_folder):
        raise TypeError("a fault in the library")

    monkeypatch.setattr(tokenizer.library, "save_pretrained", faulty_save)
    template = tokenizer.library.chat_template
    with pytest.raises(TypeError):
        tokenizer.save(Path("other"), "another template")
    assert tokenizer.library.chat_template == template
