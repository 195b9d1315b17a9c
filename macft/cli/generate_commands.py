"""The commands that generate text: `generate` and `serve`."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from macft.cli.common import (
    BaseOption,
    JsonFlag,
    MaxTokensOption,
    OverwriteFlag,
    SchemaOption,
    SourceArgument,
    command_result,
    open_session,
    parse_settings,
    split_off_settings,
)
from macft.cli.process import take_shortcuts
from macft.errors import MacftError, is_importable
from macft.json_types import JsonObject
from macft.notices import notice, printable, tracked

if TYPE_CHECKING:
    from macft.backends.decoding.sampling import Sampling
    from macft.inference.generation.completions import TextCompletion
    from macft.inference.session import InferenceSession
    from macft.tasks.scoring.generation_prompts import Question


def generate(
    source: SourceArgument,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PROMPT] [machine.key=value]...", help="A prompt, and hardware settings."),
    ] = None,
    max_tokens: MaxTokensOption = 256,
    temperature: Annotated[
        float,
        typer.Option(min=0, help="The sampling temperature. 0 is greedy decoding."),
    ] = 0.0,
    seed: Annotated[
        int | None,
        typer.Option(min=0, help="The random seed, for repeatable sampling."),
    ] = None,
    system: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="A system prompt."),
    ] = None,
    top_p: Annotated[
        float,
        typer.Option(min=0, max=1, help="Nucleus sampling: keep the likeliest tokens up to this total probability."),
    ] = 1.0,
    top_k: Annotated[
        int,
        typer.Option(min=0, metavar="N", help="Sample from the N likeliest tokens. 0 means all."),
    ] = 0,
    stop: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="A stop sequence. May be repeated."),
    ] = None,
    tools: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A JSON list of tools, in OpenAI's format."),
    ] = None,
    image: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="An image to go with the prompt. May be repeated."),
    ] = None,
    schema: SchemaOption = None,
    data: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Generate an answer for every row of a data file."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="With --data, write the answers to a .csv, .tsv or .jsonl file."),
    ] = None,
    overwrite: OverwriteFlag = False,
    base: BaseOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Generate text for a prompt, or for each row of a file. With neither, start a chat.

    \b
    macft generate runs/quickstart "How do I boil an egg?"
    macft generate runs/quickstart --data questions.csv --out answers.csv
    macft generate runs/receipts "What is the total?" --image receipt.jpg
    """
    with command_result(as_json) as result:
        from macft.backends.decoding.sampling import Sampling
        from macft.inference.structured.schemas import read_schema

        prompts, settings = split_off_settings(arguments)
        if prompts and data is not None:
            raise MacftError("Give one prompt, in quotation marks, or else --data.")
        if len(prompts) > 1:
            raise MacftError("Give one prompt, in quotation marks.")
        if image and data is not None:
            raise MacftError("--image goes with one prompt. With --data, name each row's image in a column.")
        if out and data is None:
            raise MacftError("--out writes the answers to a file's rows. Name that file with --data.")
        if schema and tools:
            raise MacftError("--schema leaves no room for a tool call. Give either that or --tools.")
        sampling = Sampling(max_tokens, temperature, seed, top_p, top_k, tuple(stop or ()), schema=read_schema(schema))
        if temperature == 0 and (top_k > 0 or top_p < 1):
            notice("--top-p and --top-k change nothing at a temperature of 0. Set --temperature to sample.")

        session = open_session(source, base, settings)
        session.require_lm_head()
        if data is None:
            result.update(_chat(session, prompts, sampling, system, _read_tools(tools), image or []))
        else:
            result["answers"] = _answer_file(
                session,
                data,
                sampling,
                system=system,
                tools_file=tools,
                out=out,
                overwrite=overwrite,
                prints_answers=not as_json,
            )


def serve(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE... [machine.key=value]...",
            help="Runs or adapters that share a base model, or one model.",
        ),
    ],
    host: Annotated[
        str,
        typer.Option(metavar="ADDRESS", help="The address to listen on. Any but loopback needs MACFT_API_KEY."),
    ] = "127.0.0.1",
    port: Annotated[
        int,
        typer.Option(min=0, max=65535, metavar="N", help="The port to listen on. 0 takes any free one."),
    ] = 8080,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A Host header to accept beside localhost. May be repeated."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="A web page that may use the server, by its origin. May be repeated."),
    ] = None,
    base: BaseOption = None,
) -> None:
    """Serve models over an OpenAI-compatible HTTP API.

    \b
    macft serve runs/quickstart runs/sql
    """
    with command_result(as_json=False):
        sources, settings = split_off_settings(arguments)
        machine, data_settings = parse_settings(settings)
        if not sources:
            raise MacftError("Name a run, an adapter or a model to serve.")
        missing_packages = [package for package in ("starlette", "uvicorn") if not is_importable(package)]
        if missing_packages:
            raise MacftError(f"Serving needs macft's 'serve' extra. Run: pip install {' '.join(missing_packages)}")
        from macft.serving import server
        from macft.serving.access import Access

        access = Access.parse(allow_host or [], allow_origin or [])
        take_shortcuts(machine)
        server.serve(sources, base, host, port, access, machine, data_settings)


def _chat(
    session: "InferenceSession",
    prompts: list[str],
    sampling: "Sampling",
    system: str | None,
    tools: list[JsonObject] | None,
    images: list[str],
) -> JsonObject:
    """Streams an answer to the prompt or, without one, to each line of standard input. Returns the last answer."""
    from macft.data.chat.image_places import user_message
    from macft.data.images.files import BadImage
    from macft.data.reading.rows import BadRow
    from macft.inference.generation.generator import stream_text

    # Unlike Path.is_file, this never raises for a prompt that is too long to be a file's name.
    if prompts and os.path.isfile(prompts[0]):  # noqa: PTH113
        notice(f"The prompt is the text {prompts[0]!r}. To answer the rows of that file, use --data.")
    try:
        session.data.prompt_images.read_all(images, Path())  # A fault is better found before a question has been typed.
    except BadImage as problem:
        raise MacftError(f"Cannot use --image: {problem}.") from None
    user_turns: Iterable[str] = prompts
    if not prompts:
        user_turns = _typed_lines()
    messages: list[JsonObject] = []
    if system:
        messages.append({"role": "system", "content": system})

    last_answer: JsonObject = {"text": ""}
    for turn, prompt in enumerate(user_turns):
        if turn == 1 and not sys.stdin.isatty():
            notice("Each line of the input is a turn in one chat. To answer each line by itself, use --data FILE.")
        try:
            messages.append(user_message(prompt, images if turn == 0 else []))
        except BadRow as problem:
            raise MacftError(f"Cannot use this prompt: {problem}.") from None
        if session.template or system:
            prompt_tokens = session.read_prompt(messages, tools)
        else:
            # A model that was trained on plain text simply continues the prompt.
            prompt_tokens = session.read_prompt(prompt, tools, images)

        answer = session.completion_of(prompt_tokens, sampling)
        for piece in stream_text(session.engine, answer, session.text_of):
            print(printable(piece), end="", flush=True)
        print()
        last_answer = _answer_as_json(session, answer, tools)
        messages.append({"role": "assistant", "content": answer.text})
    return last_answer


def _typed_lines() -> Iterator[str]:
    """Yields each line of standard input that is not blank."""
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            yield line.strip()


def _answer_file(
    session: "InferenceSession",
    data: str,
    sampling: "Sampling",
    *,
    system: str | None,
    tools_file: Path | None,
    out: Path | None,
    overwrite: bool,
    prints_answers: bool,
) -> list[JsonObject]:
    """Answers each row of a data file. Every answer is written or printed as soon as it is ready."""
    from macft.inference.data_files.prompts import read_prompts
    from macft.inference.data_files.results import result_file, write_as_they_come

    tools = _read_tools(tools_file)
    output = None
    if out:
        input_files = list(session.data.input_files(data))
        if tools_file:
            input_files.append(tools_file)
        output = result_file(out, overwrite, input_files)
    rows = session.data.read_rows(data)
    questions = read_prompts(session, rows, system, tools)
    answers: list[JsonObject] = []

    def generate_and_collect() -> Iterator[JsonObject]:
        for answer in _answer_questions(session, questions, sampling, tools):
            answers.append(answer)
            yield answer

    answer_stream = generate_and_collect()
    answers_show_progress = output is None and prints_answers and sys.stdout.isatty()
    if not answers_show_progress:
        answer_stream = tracked(answer_stream, len(rows), "Answering")
    if output:
        write_as_they_come(output, answer_stream, [row.fields for row in rows])
        print(f"Wrote {len(rows):,} answers to {out}")
    else:
        for answer, row in zip(answer_stream, rows, strict=True):
            if prints_answers:
                print(printable(f"── line {row.line}\n{answer['text']}"), flush=True)

    truncated = sum(answer["finish_reason"] == "length" for answer in answers)
    if truncated:
        notice(f"{truncated:,} of the answers did not end within {sampling.max_tokens:,} tokens (--max-tokens).")
    return answers


def _answer_questions(
    session: "InferenceSession", questions: list["Question"], sampling: "Sampling", tools: list[JsonObject] | None
) -> Iterator[JsonObject]:
    """Yields an answer for each question, in order. One without a prompt is marked as skipped."""
    generated = session.answer((question for question in questions if question.prompt), sampling)
    has_tools = bool(tools) or any(question.tools for question in questions)
    for question in questions:
        # Every answer has the same keys, since they may become the columns of a table.
        answer: JsonObject = {"text": "", "finish_reason": "skipped"}
        if has_tools:
            answer["tool_calls"] = []
        if question.prompt:
            answer.update(_answer_as_json(session, next(generated), question.tools or tools))
        yield answer


def _answer_as_json(
    session: "InferenceSession", answer: "TextCompletion", tools: list[JsonObject] | None
) -> JsonObject:
    """Returns an answer's `text` and `finish_reason` and, if it was offered tools, its `tool_calls`."""
    fields: JsonObject = {"text": session.text_of(answer), "finish_reason": answer.finish_reason}
    if tools:
        prompt_tokens = answer.tokens[: answer.prompt_length]
        tool_calls = session.replies.read(prompt_tokens, answer.text, tools).calls
        fields["tool_calls"] = tool_calls
        if tool_calls and answer.finish_reason == "stop":
            fields["finish_reason"] = "tool_calls"
    return fields


def _read_tools(path: Path | None) -> list[JsonObject] | None:
    """Reads the file of --tools: a list of tools, or an object that has one under `tools`."""
    if path is None:
        return None
    from macft.data.chat.tools import read_tools
    from macft.data.reading.rows import BadRow, SkipRow

    try:
        content = json.loads(path.read_bytes())
        if isinstance(content, dict):
            content = content.get("tools", content)
        tools = read_tools(content, set())
    except (ValueError, RecursionError, SkipRow, BadRow) as problem:
        raise MacftError(f"{path} should hold a JSON list of tools: {problem}.") from None
    if not tools or not all(_has_name(tool) for tool in tools):
        raise MacftError(f"{path} should hold a JSON list of tools, each with a name.")
    return tools


def _has_name(tool: JsonObject) -> bool:
    function = tool["function"]
    return isinstance(function, dict) and bool(function.get("name"))
