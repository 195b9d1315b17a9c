"""The Modelfile from which Ollama creates a model, and warnings about what Ollama cannot do with an export."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING

from macft.adapters.source import Source
from macft.checksums import checksum
from macft.convert.stop_tokens import chat_template, stop_tokens
from macft.data.chat.probes import SENTINEL
from macft.data.chat.template import ChatTemplate
from macft.data.reading.rows import SkipRow
from macft.errors import MacftError
from macft.files import encoded
from macft.notices import notice

if TYPE_CHECKING:
    from macft.convert.gguf.layout import GgufLayout

MODELFILE = "Modelfile"

# For these, `ollama create` always sets a built-in prompt renderer, which wins over the Modelfile's TEMPLATE.
_BUILT_IN_RENDERERS = {"gemma4": "Gemma 4", "nemotron_h": "Nemotron 3", "nemotron_h_moe": "Nemotron 3"}

_CHECKSUM_COMMENT = "# Written by macft, which replaces this file only while it is unchanged: "
# An earlier release wrote no checksum. Its Modelfiles have these lines and no others.
_MODELFILE_WITHOUT_CHECKSUM = re.compile(
    r'FROM .+\nTEMPLATE """(\{\{ \.Prompt \}\}|\{\{ if \.System \}\}.*\(slice \$\.Messages \$i\).*)"""\n'
    r'(PARAMETER stop ".+"\n)*'
)
# A Modelfile has no way to escape a quotation mark or a line break in a file name or a stop string.
_QUOTABLE = re.compile(r'[^\r\n"]+')


def write_modelfile(source: Source, layout: "GgufLayout", model_path: Path, projector_name: str | None) -> None:
    """Writes a Modelfile beside the model, unless Ollama would ignore its chat template."""
    renderer = _BUILT_IN_RENDERERS.get(layout.family.name)
    if renderer and source.has_lm_head:
        notice(
            f"No Modelfile is written. Ollama ignores a Modelfile's template for {layout.spec.model_type}, "
            f"and prompts with its own for {renderer}, which need not be the one that this model learned. "
            "llama.cpp and LM Studio use the template in the GGUF file."
        )
        return
    _warn_of_older_versions(layout, has_projector=bool(projector_name))
    text = modelfile_text(source, model_path.name, projector_name)
    model_path.with_name(MODELFILE).write_text(text, encoding="utf-8")


def say_that_it_takes_no_adapter() -> None:
    """Tells the user why an export with a GGUF LoRA has no Modelfile. Ollama has refused ADAPTER since 0.34.1."""
    notice("Ollama takes no adapters, so no Modelfile is written. For Ollama, export a merged model with --to gguf.")


def _warn_of_older_versions(layout: "GgufLayout", *, has_projector: bool) -> None:
    """Warns of what goes wrong in Ollama's own engine, which ran some families until llama.cpp took over in 0.30."""
    gguf_architecture = layout.family.name
    model_type = layout.spec.model_type
    rope_type = layout.spec.rope_parameters(0).get("rope_type")
    if gguf_architecture == "qwen3vl":
        notice(f"Ollama before 0.30 cannot load {model_type}, since it wants the vision part within the same file.")
    elif gguf_architecture in ("qwen35", "qwen35moe") and has_projector:
        notice(
            f"Ollama before 0.30 cannot load {model_type} with a projector. For text alone there, take the "
            "Modelfile's second FROM line out."
        )
    elif gguf_architecture in ("qwen3", "qwen3moe") and rope_type == "yarn":
        notice(f"Ollama before 0.30 applies yarn otherwise for {model_type}, so its outputs differ from llama.cpp's.")


def modelfile_text(source: Source, model_name: str, projector_name: str | None = None) -> str:
    """Returns a Modelfile with the source's chat template and stop tokens. Its second line has a checksum."""
    if not _QUOTABLE.fullmatch(model_name):
        raise MacftError("A Modelfile cannot name a file with a quotation mark or a line break in it.")
    lines = [f"FROM ./{model_name}"]
    if projector_name:
        lines.append(f"FROM ./{projector_name}")

    if source.has_lm_head:
        lines += _generation_lines(source)
    lines.insert(1, _checksum_line(lines))
    return "\n".join(lines) + "\n"


def _generation_lines(source: Source) -> list[str]:
    """Returns the lines that give a language model's chat template and stop tokens."""
    template = chat_template(source)
    go_template = _go_template(template) if template else "{{ .Prompt }}"
    lines = [f'TEMPLATE """{go_template}"""']

    for token_id in stop_tokens(source):
        stop_text = source.model.tokenizer.decode([token_id])
        if _QUOTABLE.fullmatch(stop_text):
            lines.append(f'PARAMETER stop "{stop_text}"')
    return lines


def is_unedited_modelfile(path: Path, model_name: str) -> bool:
    """Tells whether macft wrote this Modelfile for the named model file, and nobody has changed it since."""
    if not path.is_file():
        return False
    text = path.read_text("utf-8", "replace")
    if not text.startswith(f"FROM ./{model_name}\n"):
        return False
    from_line, *later_lines = text.removesuffix("\n").split("\n")
    if later_lines and later_lines[0] == _checksum_line([from_line, *later_lines[1:]]):
        return True
    return bool(_MODELFILE_WITHOUT_CHECKSUM.fullmatch(text))


def adds_adapter_to(path: Path, model_name: str) -> bool:
    """Tells whether a Modelfile for the named model file has an ADAPTER line, as those of an earlier release may."""
    if not path.is_file():
        return False
    lines = path.read_text("utf-8", "replace").splitlines()
    return f"FROM ./{model_name}" in lines and any(line.startswith("ADAPTER ") for line in lines)


def _checksum_line(other_lines: list[str]) -> str:
    return _CHECKSUM_COMMENT + checksum(encoded("\n".join(other_lines)))


def _go_template(template: ChatTemplate) -> str:
    """Translates a Jinja chat template into Ollama's Go template, from the text that it puts around each message."""
    opening, after_user, after_assistant, after_last_user = _text_around(template, ["user", "assistant", "user"])

    # Without a place of its own in the template, a system prompt goes before the first user message.
    before_system = opening
    after_system = "\n\n"
    if template.takes_system:
        around_system = _text_around(template, ["system", "user"])
        if len(around_system) == 3:
            before_system, after_system, _ = around_system

    # Ollama's tokenizer adds the BOS token itself.
    bos_text = template.tokenizer.decode(template.tokenizer.special_prefix_and_suffix[0])
    opening = opening.removeprefix(bos_text)
    before_system = before_system.removeprefix(bos_text)

    return "".join(
        [
            "{{ if .System }}",
            _go_literal(before_system) + "{{ .System }}" + _go_literal(after_system),
            "{{ else }}",
            _go_literal(opening),
            "{{ end }}",
            "{{ range $i, $m := .Messages }}",
            '{{ if eq $m.Role "user" }}{{ $m.Content }}',
            "{{ if eq (len (slice $.Messages $i)) 1 }}" + _go_literal(after_last_user),
            "{{ else }}" + _go_literal(after_user) + "{{ end }}",
            '{{ else if eq $m.Role "assistant" }}{{ $m.Content }}' + _go_literal(after_assistant),
            "{{ end }}",
            "{{ end }}",
        ]
    )


def _text_around(template: ChatTemplate, roles: list[str]) -> list[str]:
    """Renders a prompt with one message for each role, and returns the text before, between and after the messages."""
    try:
        prompt = template.render([{"role": role, "content": SENTINEL} for role in roles], prompt=True)
    except SkipRow as error:
        raise MacftError(f"Cannot write a Modelfile for a chat of several turns: {error}.") from None
    pieces = prompt.split(SENTINEL)
    if len(pieces) != len(roles) + 1 and roles[0] != "system":
        raise MacftError("Cannot write a Modelfile: the chat template leaves out or repeats turns.")
    return pieces


def _go_literal(text: str) -> str:
    """Returns a Go action that prints `text`. Nothing in it can be read as an action, or end the Modelfile's quotes."""
    if not text:
        return ""
    escaped = ""
    for character in text:
        if character == '"':
            escaped += r"\x22"
        else:
            escaped += json.dumps(character, ensure_ascii=False)[1:-1]
    return '{{ "' + escaped + '" }}'
