"""An Ollama Modelfile. Its Go template is made from what the Jinja one puts around marked messages."""

import json
import re
from pathlib import Path

from macft.adapters.source import Source
from macft.checksums import checksum
from macft.convert.stops import chat_template, stop_tokens
from macft.data.chat.chat_template import ChatTemplate
from macft.data.chat.rendering import MARK
from macft.data.reading.rows import SkipRow
from macft.errors import MacftError
from macft.files import encoded

_RECORD = "# Written by macft, which replaces this file only while it is unchanged: "
# Format 1 wrote no such line. Its own Modelfiles have these lines and no others.
_UNRECORDED = re.compile(
    r'FROM .+\nTEMPLATE """(\{\{ \.Prompt \}\}|\{\{ if \.System \}\}.*\(slice \$\.Messages \$i\).*)"""\n'
    r'(PARAMETER stop ".+"\n)*'
)


def modelfile(source: Source, gguf_name: str, adapter_name: str | None = None) -> str:
    if not re.fullmatch(r'[^\r\n"]+', gguf_name):
        raise MacftError("A Modelfile cannot name a file with a quotation mark or a line break in it.")
    template, tokenizer = chat_template(source), source.model.tokenizer
    lines = [f"FROM ./{gguf_name}", *([f"ADAPTER ./{adapter_name}"] if adapter_name else [])]
    lines.append(f'TEMPLATE """{_go_template(template) if template else "{{ .Prompt }}"}"""')
    stops = [tokenizer.decode([token]) for token in stop_tokens(source)]
    lines += [f'PARAMETER stop "{text}"' for text in stops if re.fullmatch(r'[^\r\n"]+', text)]
    return "\n".join([lines[0], _record(lines), *lines[1:]]) + "\n"


def is_own_modelfile(path: Path, gguf_name: str) -> bool:
    """Whether macft wrote it, for that file, and nobody has edited it."""
    text = path.read_text("utf-8", "replace") if path.is_file() else ""
    if not text.startswith(f"FROM ./{gguf_name}\n"):
        return False
    lines = text.removesuffix("\n").split("\n")
    return lines[1:2] == [_record([lines[0], *lines[2:]])] or bool(_UNRECORDED.fullmatch(text))


def _record(lines: list[str]) -> str:
    return _RECORD + checksum(encoded("\n".join(lines)))


def _go_template(template: ChatTemplate) -> str:
    opening, after_user, after_answer, after_last = _around(template, "user", "assistant", "user")
    before_system, after_system = opening, "\n\n"
    if template.takes_system and len(found := _around(template, "system", "user")) == 3:
        before_system, after_system = found[:2]
    # Ollama's tokenizer adds the opening token itself.
    bos = template.tokenizer.decode(template.tokenizer.frame[0])
    opening, before_system = opening.removeprefix(bos), before_system.removeprefix(bos)
    return (
        f"{{{{ if .System }}}}{_literal(before_system)}{{{{ .System }}}}{_literal(after_system)}"
        f"{{{{ else }}}}{_literal(opening)}{{{{ end }}}}"
        '{{ range $i, $m := .Messages }}{{ if eq $m.Role "user" }}{{ $m.Content }}'
        f"{{{{ if eq (len (slice $.Messages $i)) 1 }}}}{_literal(after_last)}"
        f"{{{{ else }}}}{_literal(after_user)}{{{{ end }}}}"
        f'{{{{ else if eq $m.Role "assistant" }}}}{{{{ $m.Content }}}}{_literal(after_answer)}'
        "{{ end }}{{ end }}"
    )


def _around(template: ChatTemplate, *roles: str) -> list[str]:
    try:
        pieces = template.render([{"role": role, "content": MARK} for role in roles], prompt=True).split(MARK)
    except SkipRow as error:
        raise MacftError(f"Cannot write a Modelfile for a chat of several turns: {error}.") from None
    if len(pieces) != len(roles) + 1 and roles[0] != "system":
        raise MacftError("Cannot write a Modelfile: the chat template leaves out or repeats turns.")
    return pieces


def _literal(text: str) -> str:
    """As a Go string, in which nothing can be read as an action or end the Modelfile's quotation."""
    if not text:
        return ""
    escaped = "".join(r"\x22" if letter == '"' else json.dumps(letter, ensure_ascii=False)[1:-1] for letter in text)
    return f'{{{{ "{escaped}" }}}}'
