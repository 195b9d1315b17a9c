"""A model of a family that is not verified runs if it passes the checks on loading, and is refused if not."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import macft
from macft.models.families import checked as checked_families
from macft.models.spec import read_spec, spec_from_config
from macft.models.weights.tensor_files import read_tensors, write_tensors
from tests.support import runs
from tests.support.damage import edit_json
from tests.support.machines import MLX, TORCH, needs_mlx
from tests.support.tiny import DECODERS, ENCODERS


def generate(folder, machine):
    return runs.macft_cli("generate", folder, "Hello", "--max-tokens", 2, *runs.machine_words(machine))


def wrap(monkeypatch, owner, name, change):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: change(original, *args, **options))


@pytest.mark.slow
def test_it_trains_with_a_notice_and_plan_says_so(tiny_model, llama, train, chats, machine, capsys):
    run = train(machine, model=tiny_model("olmoe"), train__steps=2, report=True)
    assert "checked, and not verified" in capsys.readouterr().err
    assert macft.export(run, to="hf", out="merged").check["library_gap"] < 1e-4
    plans = (
        runs.macft_cli("plan", f"model={model}", f"data.train={chats}", "--json")
        for model in (tiny_model("olmoe"), llama)
    )
    assert [plan.json["support"] for plan in plans] == ["checked", "verified"]


@pytest.mark.slow
@needs_mlx
def test_it_goes_to_mlx_lm_but_its_values_do_not_come_back(tiny_model, train):
    run = train(MLX, model=tiny_model("qwen3_next"), train__steps=2)
    for to, options in (("mlx-adapter", {}), ("mlx", {"quantize": 8})):
        assert macft.export(run, to=to, out=to, **options).check["passed"]
    assert generate("mlx", MLX).status == 0 and generate("mlx", TORCH).refused("mlx-lm's")
    assert runs.macft_cli("export", "mlx", "--to", "hf", "--out", "out").refused("--base")


def test_a_tensor_that_nothing_reads(tiny_model, machine, tmp_path):
    folder = shutil.copytree(tiny_model("olmo2"), tmp_path / "model")
    tensors = read_tensors(folder / "model.safetensors") | {"model.layers.1.mlp.gain": np.ones(3, np.float32)}
    write_tensors(folder / "model.safetensors", tensors)
    assert generate(folder, machine).refused("no place for its tensor model.layers.1.mlp.gain")


def test_logits_that_are_scaled_in_an_unknown_way(tiny_model, machine, monkeypatch):
    monkeypatch.delitem(checked_families.CHECKED_FAMILIES, "cohere")
    assert generate(tiny_model("cohere"), machine).refused("scales or caps its logits")


@needs_mlx
def test_a_tensor_that_mlx_lm_changes_unknown_to_macft(tiny_model, monkeypatch):
    entry = checked_families.CHECKED_FAMILIES["qwen3_next"]
    unshifted = replace(entry, mlx=replace(entry.mlx, shifted_norms=""))
    monkeypatch.setitem(checked_families.CHECKED_FAMILIES, "qwen3_next", unshifted)
    assert generate(tiny_model("qwen3_next"), MLX).refused("mlx-lm changes its tensor")


@pytest.mark.slow
@needs_mlx
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("olmo2", {"hidden_act": "gelu"}),
        ("olmoe", {"clip_qkv": 0.5}),
        ("starcoder2", {"sliding_window": 12}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("granitemoehybrid", {"mamba_n_groups": 2}),
    ],
)
def test_a_key_that_mlx_lm_would_ignore(family, changes, tiny_model):
    assert generate(tiny_model(family, **changes), MLX).refused("would ignore", *changes)
    assert generate(tiny_model(family, **changes), TORCH).status == 0


def library_mlp(machine):
    if machine["backend"] == "mlx":
        from mlx_lm.models.olmo2 import MLP

        return MLP, "__call__"
    from transformers.models.olmo2.modeling_olmo2 import Olmo2MLP

    return Olmo2MLP, "forward"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (lambda call, mlp, x: call(mlp, x + x.mean(0)), "rows beside it"),
        (lambda call, mlp, x: call(mlp, x + x.mean(1)[:, None]), "tokens after it"),
        (lambda call, mlp, x: call(mlp, x * (2 if x.shape[1] == 1 else 1) + 1), "with a cache"),
        (lambda _, mlp, x: mlp.gate_proj(x) * mlp.up_proj(x) @ mlp.down_proj.weight.T, "does not call its layer"),
    ],
)
def test_a_fault_in_the_librarys_code(fault, named, tiny_model, machine, monkeypatch):
    wrap(monkeypatch, *library_mlp(machine), fault)
    assert generate(tiny_model("olmo2"), machine).refused(named)


@needs_mlx
@pytest.mark.parametrize("in_place", [False, True])
def test_work_between_the_blocks_that_the_tape_would_miss(in_place, tiny_model, monkeypatch):
    from mlx_lm.models import olmo2

    def forward(model, inputs, cache=None, **_):
        h = model.embed_tokens(inputs)
        cache = cache or [None] * len(model.layers)
        for layer, layer_cache in zip(model.layers, cache):
            h = layer(h, olmo2.create_attention_mask(h, layer_cache), layer_cache)
            if in_place:
                h *= 0.5
            else:
                h = h * 0.5
        return model.norm(h)

    monkeypatch.setattr(olmo2.LlamaModel, "__call__", forward)
    assert generate(tiny_model("olmo2"), MLX).refused("between its blocks")


def test_a_plan_for_the_hub_reads_only_headers(tiny_model, hub, chats, tmp_path):
    hub.add_commit("main", tiny_model("olmoe"))
    local, remote = (
        macft.plan({"model": model, "data.train": chats, "machine": MLX}, hardware="m2-16gb")
        for model in (tiny_model("olmoe"), "owner/model")
    )
    assert remote.peak_bytes == local.peak_bytes and not list((tmp_path / "downloads").rglob("*.safetensors"))


@pytest.mark.parametrize("family", [*DECODERS, *ENCODERS])
def test_a_config_alone_gives_a_verified_models_matrices(family, tiny_model):
    spec = read_spec(tiny_model(family))
    estimate = spec_from_config(spec.config_json)
    for estimated_block, block in zip(estimate.blocks, spec.blocks, strict=True):
        assert estimated_block.matrices == block.matrices
        assert estimated_block.has_convolution_or_recurrence == block.has_convolution_or_recurrence


def test_a_type_that_transformers_has_as_no_causal_model(llama, tmp_path):
    edit_json(shutil.copytree(llama, tmp_path / "model") / "config.json", model_type="next_months")
    assert generate("model", TORCH).refused("next_months", "version of transformers")


@needs_mlx
@pytest.mark.slow
@pytest.mark.parametrize("part", range(4))
def test_the_census_finds_no_type_wrong(part, tmp_path_factory):
    from benchmarks import census

    types = census.common_types()[part::4]
    outcomes = {name: list(census.try_type(name, tmp_path_factory.mktemp(name)).values()) for name in types}
    assert not {name: results for name, results in outcomes.items() if any("WRONG" in one for one in results)}
    assert sum(results == ["right", "right"] for results in outcomes.values()) >= 0.6 * len(types)
