"""Each family's GGUF files give transformers' logits in llama.cpp: merged, and as a 4-bit base with its adapter."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

import macft
from benchmarks.tiny_models import WINDOW
from macft.adapters.metadata import AdapterMetadata
from macft.convert.gguf.families import GGUF_FAMILIES
from macft.convert.gguf.header import header_settings
from macft.convert.gguf.layout import GgufLayout
from macft.models.base import open_model
from macft.models.spec import read_spec
from tests.convert.gguf_cases import (
    ALL_CASES,
    CASES,
    SLOW_CASES,
    YARN,
    gaps,
    make_base,
    with_all_experts_active,
)
from tests.convert.programs import needs_llama_cpp
from tests.support import oracle, tiny
from tests.support.tiny import LLAMA3

MIXTURES = ["gemma4", "qwen3_5_moe", "qwen3_moe", "mixtral", "gpt_oss", "granitemoehybrid", "nemotron_h, experts"]


def test_every_family_has_a_case():
    covered = {tiny.make_config(family).get_text_config().model_type for family, _ in ALL_CASES.values()}
    assert covered == GGUF_FAMILIES.keys()


@pytest.mark.slow_except("llama")
@needs_llama_cpp
@pytest.mark.parametrize("case", [*CASES, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_CASES)])
def test_llama_cpp_gives_transformers_logits(case, tmp_path):
    family, changes = ALL_CASES[case]
    base = make_base(tmp_path, family, with_all_experts_active(family, changes))
    has_experts = any(block.experts for block in open_model(str(base)).spec.blocks)
    source = replace(oracle.random_source(base, experts=has_experts), metadata=AdapterMetadata(quantize=4))
    adapter = oracle.saved(source, tmp_path / "adapter")
    as_trained = oracle.stock_model(base, adapter, bits=4)

    macft.export(adapter, to="gguf", out="merged.gguf")
    macft.export(base, to="gguf", out="plain.gguf")
    macft.export(adapter, to="gguf", out="packed.gguf", quantize=4, separate_adapter=True)
    for token_gaps in (
        gaps("merged.gguf", as_trained),
        gaps("plain.gguf", oracle.stock_model(base, adapter), "packed-lora.gguf"),
    ):
        assert np.median(token_gaps) < 0.005 and token_gaps.max() < 0.05
    # The tables are at 8 bits here, and llama.cpp rounds activations to 8 bits for a product with packed weights.
    token_gaps = gaps("packed.gguf", as_trained, "packed-lora.gguf")
    assert np.median(token_gaps) < 0.15 * np.median(gaps("packed.gguf", as_trained))


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("case", MIXTURES)
def test_llama_cpp_picks_the_same_experts(case, tmp_path):
    """A near tie may go either way and sway the tokens after it. A wrong rule would change every token."""
    family, changes = ALL_CASES[case]
    base = make_base(tmp_path, family, changes | {"dtype": "float16"})
    macft.export(base, to="gguf", out="plain.gguf")
    assert np.quantile(gaps("plain.gguf", oracle.stock_model(base)), 0.25) < 0.005


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("muse_glimmer", {}, "It is for the families llama, .* nemotron_h"),
        ("llama", {"hidden_act": "gelu"}, "activation, gelu"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3", {"rope_parameters": LLAMA3}, "rope type, llama3"),
        ("llama", {"rope_parameters": YARN | {"beta_fast": 8.0}}, "beta_fast"),
        ("gemma2", {}, "query_pre_attn_scalar"),
        ("gemma2", {"query_pre_attn_scalar": 64, "attn_logit_softcapping": None}, "soft caps"),
        ("gemma3_text", {"query_pre_attn_scalar": 64}, "layer_types"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "layer_types"),
        ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"] + ["linear_attention"] * 2}, "layer_t"),
        ("qwen3_moe", {}, "mlp_only_layers"),
        ("granitemoehybrid", {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}, "no_rope_layers"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(family, changes, cause, tmp_path):
    tiny.make_config(family, **changes).save_pretrained(tmp_path)
    with pytest.raises(macft.MacftError, match=f"GGUF is not written.*{cause}"):
        header_settings(GgufLayout(read_spec(tmp_path)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "context", "words"),
    [
        ("phi3", {}, WINDOW, "ignores this family's sliding window"),
        (*SLOW_CASES["phi3, longrope"], 256, "longrope"),
        ("gpt_oss", {}, 1024, "yarn"),
    ],
)
def test_a_difference_that_remains_gives_a_notice(family, changes, context, words, tiny_model, capsys):
    macft.export(tiny_model(family, **changes), to="gguf", out="out.gguf")
    assert words in capsys.readouterr().err
    fields = gguf.GGUFReader("out.gguf").fields
    assert [field.contents() for key, field in fields.items() if key.endswith(".context_length")] == [context]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gpt2", "gemma4", "qwen3_5_moe"])
def test_the_check_runs_the_files_on_each_backend(case, machine, tmp_path):
    source = replace(oracle.random_source(make_base(tmp_path, *ALL_CASES[case])), metadata=AdapterMetadata(quantize=4))
    adapter = oracle.saved(source, tmp_path / "adapter")
    options = {"quantize": 4, "separate_adapter": True, "overrides": {"machine": machine}}
    check = macft.export(adapter, to="gguf", out="out", **options).check
    assert check["inputs"] == 3 and check["tuning_survived"] == pytest.approx(1, abs=0.05)
