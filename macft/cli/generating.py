"""The commands that write answers."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from macft.cli.common import SETTING, Base, Json, MaxTokens, Overwrite, Source, outcome, runner_for
from macft.errors import MacftError, is_importable
from macft.notices import notice, printable, tracked

if TYPE_CHECKING:
    from macft.backends.decoding.sampling import Sampling
    from macft.inference.answers import Answer
    from macft.inference.runner import Runner


def generate(
    source: Source,
    words: Annotated[list[str] | None, typer.Argument(metavar="[PROMPT] [machine.key=value]...")] = None,
    max_tokens: MaxTokens = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.0,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    top_p: Annotated[
        float, typer.Option(min=0, max=1, help="Draw from the likeliest tokens that hold this share.")
    ] = 1.0,
    top_k: Annotated[int, typer.Option(min=0, metavar="N", help="Draw from the N likeliest tokens. 0 is all.")] = 0,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End before this text. May be repeated.")
    ] = None,
    tools: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A JSON list of tools, as OpenAI has them.")
    ] = None,
    data: Annotated[str | None, typer.Option(metavar="FILE", help="Answer every row of a data file.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="With --data, write .csv, .tsv or .jsonl.")] = None,
    overwrite: Overwrite = False,
    base: Base = None,
    as_json: Json = False,
) -> None:
    """Stream an answer, or answer a file. With neither a prompt nor a file, chat.

    \b
    macft generate runs/quickstart "How do I boil an egg?"
    macft generate runs/quickstart --data questions.csv --out answers.csv
    """
    with outcome(as_json) as result:
        from macft.backends.decoding.sampling import Sampling

        prompts = [word for word in words or [] if not SETTING.match(word)]
        if len(prompts) + (data is not None) > 1:
            raise MacftError("Give one prompt, in quotation marks" + (", or else --data." if data else "."))
        if out and data is None:
            raise MacftError("--out writes the answers to a file's rows. Name that file with --data.")
        sampling = Sampling(max_tokens, temperature, seed, top_p, top_k, tuple(stop or ()))
        if not temperature and (top_k or top_p < 1):
            notice("--top-p and --top-k change nothing at a temperature of 0. Set --temperature to sample.")
        runner = runner_for(source, base, [word for word in words or [] if SETTING.match(word)])
        runner.require_lm_head()
        if data is None:
            result |= _chat(runner, prompts, sampling, system, _read_tools(tools) if tools else None)
        else:
            result["answers"] = _answer_file(runner, data, sampling, system, tools, out, overwrite, not as_json)


def serve(
    words: Annotated[
        list[str],
        typer.Argument(metavar="SOURCE... [machine.key=value]...", help="Runs or adapters of one base, or a model."),
    ],
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Any but loopback needs MACFT_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free one.")] = 8080,
    base: Base = None,
) -> None:
    """Answer over HTTP, as OpenAI's API does.

    \b
    macft serve runs/quickstart runs/sql
    """
    with outcome(as_json=False):
        from macft.recipe_files import parse_overrides, source_settings

        settings = source_settings(parse_overrides([word for word in words if SETTING.match(word)]))
        if not (sources := [word for word in words if not SETTING.match(word)]):
            raise MacftError("Name a run, an adapter or a model to serve.")
        if missing := [package for package in ("starlette", "uvicorn") if not is_importable(package)]:
            raise MacftError(f"Serving needs macft's 'serve' extra. Run: pip install {' '.join(missing)}")
        from macft.serving import server

        server.serve(sources, base, host, port, *settings)


def _chat(runner: "Runner", prompts: list[str], sampling: "Sampling", system: str | None, tools: Any) -> dict[str, Any]:
    from macft.inference.answers import streamed

    if prompts and os.path.isfile(prompts[0]):  # noqa: PTH113 (never raises)
        notice(f"The prompt is the text {prompts[0]!r}. To answer the rows of that file, use --data.")
    history: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    result: dict[str, Any] = {"text": ""}
    for number, prompt in enumerate(prompts or iter(_ask, None)):
        if number == 1 and not sys.stdin.isatty():
            notice("Each line of the input is a turn in one chat. To answer each line by itself, use --data FILE.")
        history.append({"role": "user", "content": prompt})
        answer = runner.answer(runner.prompt_tokens(history if runner.template or system else prompt, tools), sampling)
        for piece in streamed(runner.engine, answer):
            print(printable(piece), end="", flush=True)
        print()
        result = _described(runner, answer, tools)
        history.append({"role": "assistant", "content": answer.text})
    return result


def _answer_file(
    runner: "Runner", data: str, sampling: "Sampling", system: str | None, tools_file: Path | None, out: Path | None,
    overwrite: bool, prints: bool,
) -> list[dict[str, Any]]:  # fmt: skip
    from macft.inference.prompts import read_prompts
    from macft.inference.result_files import result_file, write_as_they_come

    tools = _read_tools(tools_file) if tools_file else None
    output = result_file(out, overwrite, [*runner.inputs(data), *filter(None, [tools_file])]) if out else None
    rows = runner.rows(data)
    questions = read_prompts(runner, rows, system, tools)
    answers, described = runner.answers((q.prompt for q in questions if q.prompt), sampling), []
    has_tools = bool(tools) or any(question.tools for question in questions)

    def results() -> Iterator[dict[str, Any]]:
        for question in questions:
            found: dict[str, Any] = {"text": "", "finish_reason": "skipped"}
            found |= {"tool_calls": []} if has_tools else {}
            if question.prompt:
                found |= _described(runner, next(answers), question.tools or tools)
            described.append(found)
            yield found

    if output:
        write_as_they_come(output, tracked(results(), len(rows), "Answering"), [row.fields for row in rows])
        print(f"Wrote {len(rows):,} answers to {out}")
    else:  # In a terminal, the answers themselves show the progress.
        shown = results() if prints and sys.stdout.isatty() else tracked(results(), len(rows), "Answering")
        for found, row in zip(shown, rows, strict=True):
            if prints:
                print(printable(f"── line {row.line}\n{found['text']}"), flush=True)
    if cut := sum(found["finish_reason"] == "length" for found in described):
        notice(f"{cut:,} of the answers did not end within {sampling.max_tokens:,} tokens (--max-tokens).")
    return described


def _described(runner: "Runner", answer: "Answer", tools: Any) -> dict[str, Any]:
    found: dict[str, Any] = {"text": answer.text, "finish_reason": answer.finish_reason}
    if tools:
        found["tool_calls"] = runner.replies.read(answer.tokens[: answer.prompt_length], answer.text, tools).calls
        found["finish_reason"] = (
            "tool_calls" if found["tool_calls"] and answer.finish_reason == "stop" else answer.finish_reason
        )
    return found


def _read_tools(path: Path) -> list[dict[str, Any]]:
    import json

    from macft.data.chat.tool_calls import read_tools
    from macft.data.reading.rows import BadRow, SkipRow

    try:
        given = json.loads(path.read_bytes())
        tools = read_tools(given.get("tools", given) if isinstance(given, dict) else given, set())
    except (ValueError, RecursionError, SkipRow, BadRow) as problem:
        raise MacftError(f"{path} should hold a JSON list of tools: {problem}.") from None
    if not tools or not all(isinstance(tool["function"], dict) and tool["function"].get("name") for tool in tools):
        raise MacftError(f"{path} should hold a JSON list of tools, each with a name.")
    return tools


def _ask() -> str | None:
    """The next line typed, or None at the end of input."""
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line or line.strip():
            return line.strip() or None
