"""The model card. It holds no local path and no training row, and users' text stays inside code blocks."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from macft.adapters.reading import CONFIG, PEFT_WEIGHTS
from macft.adapters.source import AdapterMetadata
from macft.convert.gguf import pair as gguf_pair
from macft.files import read_json
from macft.models.weights.tensor_files import list_tensors
from macft.tasks.classifier import SingleLabel
from macft.tasks.registry import stored_task

_LIBRARIES = {"peft": "peft", "hf": "transformers", "mlx": "mlx", "mlx-adapter": "mlx", "gguf": "gguf"}
_LIBRARIES |= {"gguf-adapter": "gguf"}
_WHOLE_TABLE = re.compile(r"\.(lm_head|wte|embed_\w+|\w*embeddings)(\.token_adapter)?(\.base_layer)?\.weight$")


def model_card(
    repo: str, kind: str, metadata: AdapterMetadata, base: str | None, files: list[Path], has_template: bool
) -> str:
    is_adapter = kind in ("peft", "mlx-adapter", "gguf-adapter")
    header: dict[str, Any] = {"base_model": base} if base else {}
    header |= {"base_model_relation": "adapter" if is_adapter else "finetune"} if base else {}
    header |= {
        "library_name": _LIBRARIES[kind],
        "pipeline_tag": "text-classification" if metadata.labels else "text-generation",
    }
    tag, method = {"dora": ("dora", "DoRA"), "full": ("full-tuning", "")}.get(
        str(metadata.recipe.get("method")), ("lora", "LoRA")
    )
    header["tags"] = ["macft", tag]
    what = f"A {method} adapter for" if is_adapter else "A model made from"
    origin = f"[{base}](https://huggingface.co/{base})" if base else "a model that is not on the Hub"
    sections = [
        f"# {repo.rpartition('/')[2]}",
        f"{what} {origin}, for {stored_task(metadata.task).description}, with macft.",
    ]
    if metadata.quantize and is_adapter:
        sections.append(
            f"It was trained on {int(metadata.quantize)}-bit weights. "
            "On the original ones, its outputs differ a little."
        )
    sections += [
        "## Use",
        _snippet(repo, kind, metadata, base or "BASE_MODEL", files, has_template and metadata.chat is not False),
    ]
    for title, content in (("Labels", metadata.labels), ("Metrics", metadata.metrics), ("Recipe", metadata.recipe)):
        if content:
            sections += [f"## {title}", f"```json\n{_inert_json(content, indent=2)}\n```"]
    return f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n\n" + "\n\n".join(sections) + "\n"


def _snippet(repo: str, kind: str, metadata: AdapterMetadata, base: str, files: list[Path], is_chat: bool) -> str:
    if kind.startswith("gguf"):
        return f"```sh\n{_llama_cpp_commands(repo, [path for path in files if path.suffix.lower() == '.gguf'])}\n```"
    chat = '[{"role": "user", "content": "Hello"}], add_generation_prompt=True'
    lines = [f"repo = {repo!r}"]
    config = next((read_json(path) for path in files if path.name == CONFIG), {})
    pinned = f", revision={_inert_json(config['revision'])}" if config.get("revision") else ""
    if kind.startswith("mlx"):
        imports = ["from mlx_lm import generate, load"]
        if kind == "mlx":
            lines.append("model, tokenizer = load(repo)")
        else:
            imports = [
                "from huggingface_hub import snapshot_download",
                *imports,
                "from transformers import AutoTokenizer",
            ]
            lines += [
                f"model, _ = load({base!r}{pinned}, adapter_path=snapshot_download(repo))",
                "tokenizer = AutoTokenizer.from_pretrained(repo)",
            ]
        prompt = f"tokenizer.apply_chat_template({chat}, return_dict=False)" if is_chat else '"Hello"'
        lines.append(f"print(generate(model, tokenizer, {prompt}, max_tokens=50))")
        return _python(imports, lines)

    loader = "AutoModelForSequenceClassification" if metadata.labels else "AutoModelForCausalLM"
    imports = [f"from transformers import {loader}, AutoTokenizer"]
    lines.append("tokenizer = AutoTokenizer.from_pretrained(repo)")
    if metadata.labels:
        lines.append(f"labels = {_inert_json(metadata.labels)}")
    if kind == "peft":
        imports.insert(0, "from peft import PeftModel")
        head = (
            ", num_labels=len(labels), pad_token_id=tokenizer.pad_token_id, ignore_mismatched_sizes=True"
            if metadata.labels
            else ""
        )
        lines += [
            f"base = {loader}.from_pretrained({base!r}{pinned}{head})",
            *_resizing(config, files),
            "model = PeftModel.from_pretrained(base, repo)",
        ]
    else:
        lines.append(f"model = {loader}.from_pretrained(repo)")
    if metadata.labels:
        lines.append('logits = model(**tokenizer("Your text", return_tensors="pt")).logits[0]')
        activation = "softmax(-1)" if stored_task(metadata.task) is SingleLabel else "sigmoid()"
        lines.append(f"print(dict(zip(labels, logits.{activation}.tolist())))")
    else:
        encode = f"tokenizer.apply_chat_template({chat}" if is_chat else 'tokenizer("Hello"'
        lines.append(f'inputs = {encode}, return_tensors="pt")')
        lines.append("print(tokenizer.decode(model.generate(**inputs, max_new_tokens=50)[0]))")
    return _python(imports, lines)


def _resizing(config: dict[str, Any], files: list[Path]) -> list[str]:
    """PEFT needs a base whose vocabulary has the adapter's size."""
    tensors = list_tensors(next(path for path in files if path.name == PEFT_WEIGHTS))
    if sizes := [tensor.shape[0] for name, tensor in tensors.items() if _WHOLE_TABLE.search(name)]:
        return [f"base.resize_token_embeddings({sizes[0]}, mean_resizing=False)"]
    indices = config.get("trainable_token_indices") or []
    tokens = [token for own in (indices.values() if isinstance(indices, dict) else [indices]) for token in own]
    if not tokens:
        return []
    return [
        f"size = max({int(max(tokens)) + 1}, base.get_input_embeddings().num_embeddings)",
        "base.resize_token_embeddings(size, mean_resizing=False)",
    ]


def _llama_cpp_commands(repo: str, files: list[Path]) -> str:
    model = next((path for path in files if not gguf_pair.is_adapter(path)), None)
    if model and not gguf_pair.needs_adapter(model):
        return f"llama-cli --hf-repo {repo} --hf-file {_inert_json(model.name)}"
    names = (model.name, gguf_pair.adapter_beside(model).name) if model else ("BASE_MODEL.gguf", files[0].name)
    return f"hf download {repo} --local-dir .\nllama-cli --model {_inert_json(names[0])} --lora {_inert_json(names[1])}"


def _python(imports: list[str], lines: list[str]) -> str:
    return "```python\n" + "\n".join([*imports, "", *lines]) + "\n```"


def _inert_json(value: Any, indent: int | None = None) -> str:
    """With no character that could end a code block, or open a tag."""
    return json.dumps(value, indent=indent, ensure_ascii=False).replace("`", r"\u0060").replace("<", r"\u003c")
