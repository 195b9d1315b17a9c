"""`macft serve`, with the stock openai client. Each server is a process of its own, on a free port of loopback."""

import json
import os
import random
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Annotated, Literal

import httpx
import numpy as np
import openai
import psutil
import pydantic
import pytest
import torch

import macft
from macft.serving import guard
from tests.support import oracle, runs, samples, tagging, templates, tiny
from tests.support.samples import assistant, user

PARAMETERS = {"type": "object", "properties": {"at": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": PARAMETERS}}]
STRICT_TOOLS = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
CALL = assistant("", tool_calls=[{"name": "tide", "arguments": {"at": "sea"}}])
CHAT = {"model": "one", "messages": [user("Hi")], "max_tokens": 3}


@contextmanager
def serving(*words, key=""):
    """Runs `macft serve` with these arguments, and checks afterwards that it ends cleanly on a signal."""
    process = runs.start_macft("serve", *words, "--port", 0, env=os.environ | {"MACFT_API_KEY": key})
    try:
        serving_line = next(line for line in process.stderr if "http://" in line)
        url = re.search(r"http://\S+", serving_line)[0]
        with httpx.Client(base_url=url, trust_env=False, timeout=100) as http:
            client = openai.OpenAI(base_url=url, api_key=key or "none", max_retries=0)
            yield SimpleNamespace(client=client, http=http, process=process, port=http.base_url.port)
        process.send_signal(signal.SIGTERM)
        assert process.wait(20) == 130 and process.stderr.read() == "Interrupted.\n"
    finally:
        process.kill()
        process.communicate()


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_model):
    """Two adapters of other shapes, one that has learned to call a tool, and a classifier."""
    folder = tmp_path_factory.mktemp("served")
    base = tiny_model()
    oracle.saved(oracle.random_source(base), folder / "one")
    oracle.saved(oracle.random_source(base, rank=2, alpha=40, layers=1), folder / "two")
    oracle.saved(oracle.random_source(base, labels=["sea", "sky"]), folder / "labels")
    ranker = oracle.random_source(base, labels=["relevance"], task="rerank")
    oracle.saved(replace(ranker, metadata=replace(ranker.metadata, has_pairs=True)), folder / "ranker")
    result = {"role": "tool", "content": "high"}
    messages = [user("Tide?"), CALL, result, assistant("It is high.")]
    rows = [{"messages": messages, "tools": tools} for tools in (TOOLS, STRICT_TOOLS)]
    data = {"train": rows, "chat_template": "plain-tools"}
    train = {"steps": 70, "learning_rate": 0.02}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MACFT_CACHE", str(folder / "cache"))
        patch.setattr("macft.report.page.write_report", lambda *_: None)
        macft.train({"model": base, "output": folder / "caller", "data": data, "train": train})
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MACFT_CACHE", str(folder / "cache"))
        patch.setenv("NO_PROXY", "127.0.0.1")
        with serving(*(folder / name for name in ("one", "two", "caller", "labels", "ranker"))) as running_server:
            yield running_server


def assert_refused(response, status, phrase=""):
    error = response.json()["error"]
    assert response.status_code == status and set(error) == {"message", "type", "param", "code"}, error
    assert phrase in error["message"] and len(error["message"]) < 600


def raw_request(port, body, length=None):
    """Sends a chat request and returns its open connection. A `length` beyond the body's leaves it unfinished."""
    connection = socket.create_connection(("127.0.0.1", port))
    content = json.dumps(body).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(content)}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


def assert_sixteen_clients_get_their_own_answers(server, folder, machine):
    asked = [("one" if n % 2 else "two", row["messages"][:1], n) for n, row in enumerate(tiny.corpus()[:16])]

    def options(n):
        return {"max_tokens": 10 + n, "temperature": n % 3 / 2, "seed": n}

    def ask(name, messages, n):
        is_streamed = n % 4 > 1
        response = server.client.chat.completions.create(
            model=name, messages=messages, stream=is_streamed, **options(n)
        )
        if is_streamed:
            return "".join(chunk.choices[0].delta.content or "" for chunk in response)
        return response.choices[0].message.content

    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(ask, *zip(*asked)))
    models = {name: macft.load(folder / name, machine=machine) for name in ("one", "two")}
    assert together == [models[name].generate(messages, **options(n)) for name, messages, n in asked]


@pytest.mark.slow
def test_the_stock_client(server, folder, llama):
    """One test for all, so that the tests' workers do not each start a server."""
    client = server.client
    assert [model.id for model in client.models.list()] == ["one", "two", "caller", "labels", "ranker", "base"]
    assert client.models.retrieve("base").object == "model"
    routes = (
        chats_and_streams,
        completions,
        tool_calls,
        structured_output,
        log_probs,
        embeddings_and_labels,
        reranking,
    )
    for check in (*routes, refusals, hosts, hanging_up):
        check(server, folder, llama)
    assert_sixteen_clients_get_their_own_answers(server, folder, None)


def chats_and_streams(server, folder, llama):
    create = server.client.chat.completions.create
    messages = [user([{"type": "text", "text": "Hi"}])]
    paths = {"one": folder / "one", "base": llama}
    expected = {name: macft.load(path).generate("Hi", max_tokens=9) for name, path in paths.items()}
    for name, text in expected.items():
        response = create(model=name, messages=messages, max_completion_tokens=9)
        choice = response.choices[0]
        assert (response.model, choice.message.content, choice.finish_reason) == (name, text, "length")
        chunks = list(
            create(model=name, messages=messages, max_tokens=9, stream=True, stream_options={"include_usage": True})
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == text
        assert chunks[0].choices[0].delta.role == "assistant" and chunks[-2].choices[0].finish_reason == "length"
        assert chunks[-1].usage == response.usage and len({chunk.id for chunk in chunks}) == 1
    prompt = tiny.byte_level_tokenizer().apply_chat_template([user("Hi")], add_generation_prompt=True)["input_ids"]
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (len(prompt), 9)
    assert expected["one"] != expected["base"]
    stopped = create(model="base", messages=messages, max_tokens=9, stop=text[-3:]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (text.partition(text[-3:])[0], "stop")
    assert len({choice.message.content for choice in create(**CHAT, n=3, temperature=1, seed=-1).choices}) == 3


def completions(server, folder, llama):
    stock = oracle.stock_model(llama)
    tokenizer = tiny.byte_level_tokenizer()
    prompts = [tokenizer.encode(text) for text in ("The sea", "What is the sun")]
    expected = [tokenizer.decode(oracle.stock_answer(stock, prompt, 4)) for prompt in prompts]
    for batch in (prompts, ["The sea", "What is the sun"]):
        response = server.client.completions.create(model="base", prompt=batch, max_tokens=4)
        assert [choice.text for choice in response.choices] == expected
    chunks = server.client.completions.create(model="base", prompt="The sea", max_tokens=4, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected[0]


def tool_calls(server, folder, llama):
    chats = server.client.chat.completions
    asked = {"model": "caller", "messages": [user("Tide?")], "tools": TOOLS}
    with chats.stream(**asked) as stream:
        streamed = stream.get_final_completion()
    responses = [chats.create(**asked, tool_choice=choice) for choice in ("auto", "required", TOOLS[0])]
    # Each of these stop strings lies within the call.
    for more in ({}, {"tool_choice": "required"}, {"tools": STRICT_TOOLS}):
        responses.append(chats.create(**asked | more, stop=["name", "tide", "sea", "}"]))
    for response in (streamed, *responses):
        message = response.choices[0].message
        (call,) = message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("tide", {"at": "sea"})
        assert response.choices[0].finish_reason == "tool_calls" and not message.content
    unknown_tool = {"type": "function", "function": {"name": "moon"}}
    assert_refused(server.http.post("chat/completions", json=asked | {"tool_choice": unknown_tool}), 400, "moon")
    asked["messages"] += [message, {"role": "tool", "tool_call_id": call.id, "content": "high"}]
    assert chats.create(**asked).choices[0].message.content == "It is high."
    assert chats.create(**asked, stop=" high").choices[0].message.content == "It is"
    (folder / "tools.json").write_text(json.dumps(TOOLS))
    printed = runs.macft_cli("generate", folder / "caller", "Tide?", "--tools", folder / "tools.json", "--json").json
    assert printed["tool_calls"] == CALL["tool_calls"] and printed["finish_reason"] == "tool_calls"


class Port(pydantic.BaseModel):
    name: Annotated[str, pydantic.Field(max_length=5)]
    size: Literal["small", "large"]


class Voyage(pydantic.BaseModel):
    ports: Annotated[list[Port], pydantic.Field(min_length=1, max_length=2)]
    days: Annotated[int, pydantic.Field(ge=1, le=30)] | None


def structured_output(server, folder, llama):
    chats = server.client.chat.completions
    asked = {"model": "one", "messages": [user("Where to?")], "temperature": 1, "seed": 0, "max_tokens": 900}
    choices = chats.parse(**asked, response_format=Voyage, n=3).choices
    assert all(isinstance(choice.message.parsed, Voyage) for choice in choices)
    with chats.stream(**asked, response_format=Voyage) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == choices[0].message.parsed

    # This model has only ever called another tool, with other arguments.
    asked |= {"model": "caller", "tools": [openai.pydantic_function_tool(Voyage)], "parallel_tool_calls": False}
    choice = chats.parse(**asked | {"messages": [user("Tide?")]}, tool_choice="required").choices[0]
    assert isinstance(choice.message.tool_calls[0].function.parsed_arguments, Voyage)
    assert choice.finish_reason == "tool_calls"


def log_probs(server, folder, llama):
    tokenizer = tiny.byte_level_tokenizer()
    prompt = tokenizer.apply_chat_template([user("Hi")], add_generation_prompt=True)["input_ids"]
    stock = oracle.stock_model(llama)
    forced = tokenizer.encode("a")[0]
    # The log-probabilities are the model's own, whatever has chosen the token.
    settings = {"model": "base", "max_tokens": 4, "logit_bias": {str(forced): 100}, "temperature": 0.5}
    logits = stock(torch.tensor([prompt + [forced] * 3])).logits[0, -4:].detach()
    expected = logits.log_softmax(1)

    create = server.client.chat.completions.create
    entries = create(messages=[user("Hi")], logprobs=True, top_logprobs=3, **settings).choices[0].logprobs.content
    assert [(entry.token, entry.bytes) for entry in entries] == [("a", [97])] * 4
    np.testing.assert_allclose([entry.logprob for entry in entries], expected[:, forced], atol=1e-4)
    top = [[rival.logprob for rival in entry.top_logprobs] for entry in entries]
    np.testing.assert_allclose(top, expected.topk(3).values, atol=1e-4)
    chunks = create(messages=[user("Hi")], logprobs=True, top_logprobs=3, stream=True, **settings)
    streamed = [chunk.choices[0].logprobs for chunk in chunks]
    assert [entry for logprobs in streamed if logprobs for entry in logprobs.content] == entries

    plain = server.client.completions.create(prompt=prompt, logprobs=1, **settings).choices[0].logprobs
    assert (plain.tokens, plain.text_offset) == (["a"] * 4, [0, 1, 2, 3])
    np.testing.assert_allclose(plain.token_logprobs, expected[:, forced], atol=1e-4)


def embeddings_and_labels(server, folder, llama):
    texts = ["the sea", "rows.csv"]
    for name, path, options in (("two", folder / "two", {}), ("base", llama, {"encoding_format": "float"})):
        response = server.client.embeddings.create(model=name, input=texts, **options)
        vectors = [item.embedding for item in response.data]
        np.testing.assert_allclose(vectors, macft.load(path).embed(texts), atol=1e-5)
    items = server.http.post("classify", json={"model": "labels", "input": [*texts, "é " * 2000]}).json()["data"]
    for item, expected in zip(items, macft.load(folder / "labels").predict(texts)):
        assert item["label"] == expected["label"] and item["scores"] == pytest.approx(expected["scores"], abs=1e-5)
    assert [item["truncated"] for item in items] == [False, False, True]

    threshold = (items[0]["confidence"] + items[1]["confidence"]) / 2
    body = {"model": "labels", "input": texts, "min_confidence": threshold}
    for item, unfiltered in zip(server.http.post("classify", json=body).json()["data"], items):
        assert item["abstained"] == (unfiltered["confidence"] < threshold)
        assert item["label"] == (None if item["abstained"] else unfiltered["label"])
    assert_refused(server.http.post("classify", json=body | {"min_confidence": 90}), 400, "min_confidence")


def reranking(server, folder, llama):
    texts = ["the sea", "rope and sail", "é " * 2000]
    expected = macft.load(folder / "ranker").rerank("a ship", texts)
    request = {"model": "ranker", "query": "a ship", "documents": [{"text": texts[0], "id": 7}, *texts[1:]]}
    results = server.http.post("rerank", json=request | {"return_documents": True}).json()["results"]
    for result, entry in zip(results, expected, strict=True):
        assert (result["index"], result["document"]["text"]) == (entry["index"], entry["text"])
        assert result["relevance_score"] == pytest.approx(entry["score"], abs=1e-5)
        assert result["truncated"] == (entry["index"] == 2)
    assert len(server.http.post("rerank", json=request | {"top_n": 1}).json()["results"]) == 1

    for pairs in ([["a ship", expected[0]["text"]]], {"text": "a ship", "text_pair": expected[0]["text"]}):
        (item,) = server.http.post("classify", json={"model": "ranker", "input": pairs}).json()["data"]
        assert item["value"] == pytest.approx(expected[0]["score"], abs=1e-5)
    assert_refused(server.http.post("classify", json={"model": "ranker", "input": "a"}), 400, "takes pairs")
    assert_refused(server.http.post("rerank", json=request | {"model": "labels"}), 400, "not a reranker")
    assert_refused(server.http.post("rerank", json=request | {"documents": [" "]}), 400, "is empty")


BAD_CHATS = [
    ({"messages": []}, "messages"),
    ({"messages": "Hi"}, "messages"),
    ({"messages": [{"role": "pirate", "content": "Hi"}]}, "pirate"),
    ({"messages": [user([{"type": "image_url", "image_url": {"url": "x"}}])]}, "not text"),
    ({"messages": [user("a"), assistant(None, tool_calls=[7])]}, "no name"),
    ({"messages": [user("é " * 2000)]}, "this model takes at most 1,023"),
    ({"messages": [user("a" * 99_999)]}, "far longer"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"temperature": "hot"}, "temperature"),
    ({"stop": [""]}, "stop strings"),
    ({"n": 999}, "n:"),
    ({"frequency_penalty": 3}, "frequency_penalty"),
    ({"response_format": {"type": "json_schema"}}, "response_format"),
    ({"response_format": {"type": "json_object"}, "stop": "}"}, "cannot be used with a schema"),
    ({"response_format": {"type": "json_object", "schema": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"logit_bias": {"999999": 1}}, "out of range"),
    ({"logit_bias": {"sea": 1}}, "logit_bias"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"chat_template_kwargs": {"enable_thinking": True}}, "no variable enable_thinking"),
    ({"chat_template_kwargs": {"a": "strftime_now('x')"}}, "chat_template_kwargs"),
    ({"reasoning_effort": "low"}, "reasoning_effort"),
    ({"guided_json": {"type": "object"}}, "guided_json"),
    ({"add_generation_prompt": False}, "add_generation_prompt"),
    ({"next_years_sampler": 0}, "next_years_sampler"),
    ({"tools": TOOLS}, "plain-tools"),
    ({"tools": [{"function": "f"}]}, "tools"),
    ({"tool_choice": "required"}, "tool_choice requires a tool call"),
    ({"model": "labels"}, "cannot generate text"),
]


def refusals(server, folder, llama):
    http = server.http
    for changes, phrase in BAD_CHATS:
        assert_refused(http.post("chat/completions", json=CHAT | changes | {"stream": True}), 400, phrase)
    for content in (
        b"",
        b"{",
        b"[]",
        b"\xff",
        b"[" * 99_999,
        b'{"model": "one", "messages": [{"content": "\\ud800"}]}',
    ):
        assert_refused(http.post("chat/completions", content=content), 400)
    for model in (str(folder / "one"), "../one", str(llama)):
        with pytest.raises(openai.NotFoundError) as raised:
            server.client.chat.completions.create(**CHAT | {"model": model})
        assert raised.value.code == "model_not_found"
    assert_refused(http.post("completions", json={"model": "one", "prompt": [10**9]}), 400, "tokens")
    assert_refused(http.post("embeddings", json={"model": "one", "input": ["a", " "]}), 400, "empty")
    assert_refused(http.post("embeddings", json={"model": "one", "input": "é " * 2000}), 400, "takes")
    for tokens in ([5, 6], [[5, 6], [7]]):
        response = http.post("embeddings", json={"model": "one", "input": tokens})
        assert_refused(response, 400, "check_embedding_ctx_length=False")
    neutral = {"repetition_penalty": 1.0, "min_p": 0, "chat_template_kwargs": {}, "guided_json": None, "store": True}
    assert http.post("chat/completions", json=CHAT | neutral).is_success
    assert_refused(http.post("classify", json={"model": "one", "input": "a"}), 400, "not a classifier")
    assert_refused(http.get("chat/completions"), 405)
    assert_refused(http.get("files"), 404)
    for content in (b" " * (guard.MAX_BODY_BYTES + 1), iter([b" " * guard.MAX_BODY_BYTES, b"{}"])):
        assert_refused(http.post("chat/completions", content=content), 413, "2 MiB")
    assert http.post("chat/completions", json=CHAT | {"presence_penalty": 0, "user": "a", "logprobs": False}).is_success


def hosts(server, folder, llama):
    for headers in ({"Host": "example.test"}, {"Host": "localhost.example.test"}, {"Origin": "https://example.test"}):
        assert_refused(server.http.get("models", headers=headers), 403)
    for host in ("LOCALHOST:80", "[::1]:8080", "127.0.0.1"):
        assert server.http.get("models", headers={"Host": host}).is_success


@pytest.mark.slow
def test_allowed_hosts_and_pages_and_a_templates_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    model = templates.make_chat_model("qwen3", tmp_path)
    page = "https://app.example.test"
    with serving(model, "--allow-host", "Host.Docker.Internal:8080", "--allow-origin", f"{page}:443/chat") as server:
        http = server.http
        assert http.get("models", headers={"Host": "host.docker.internal:8080"}).is_success
        assert http.get("models", headers={"Origin": page}).headers["access-control-allow-origin"] == page
        asking = {"Origin": page, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-a"}
        assert http.options("chat/completions", headers=asking).is_success
        for headers in ({"Host": "app.example.test"}, {"Origin": f"{page}:8443"}, {"Origin": "null"}):
            assert_refused(http.get("models", headers=headers), 403, "--allow-")
        assert "access-control-allow-origin" not in http.get("models", headers={"Origin": "http://localhost"}).headers

        def prompt_tokens(**settings):
            return http.post("chat/completions", json=CHAT | {"model": "base"} | settings).json()["usage"][
                "prompt_tokens"
            ]

        tokenizer = templates.make_tokenizer(templates.template_text("qwen3"))
        prompt = tokenizer.apply_chat_template(CHAT["messages"], add_generation_prompt=True, enable_thinking=False)
        without_thinking = len(prompt["input_ids"])
        assert prompt_tokens(chat_template_kwargs={"enable_thinking": False}) == without_thinking
        assert prompt_tokens(reasoning_effort="none") == without_thinking
        assert prompt_tokens(reasoning_effort="high") == prompt_tokens() < without_thinking


@pytest.mark.parametrize(
    "option", ["--allow-host=*", "--allow-origin=*", "--allow-origin=null", "--allow-origin=a.test"]
)
def test_only_one_named_host_or_page_can_be_allowed(option, llama):
    outcome = runs.macft_cli("serve", llama, option)
    assert outcome.status == 2 and "takes one" in outcome.err


def hanging_up(server, folder, llama):
    long = CHAT | {"max_tokens": 1000, "n": 64, "temperature": 0.1}
    held = []
    for number in range(guard.MAX_OPEN_REQUESTS):
        length = 999 if number > 8 else None  # Most of them hold their place by never finishing their body.
        held.append(raw_request(server.port, long | {"stream": number % 2 > 0}, length))

    def is_queue_full():
        # Each try adds a request, since one of those above may have been turned away while a try held the last place.
        held.append(raw_request(server.port, long, 999))
        return server.http.get("models").status_code == 429

    wait_until(is_queue_full)
    assert_refused(server.http.post("chat/completions", json=CHAT), 429)
    for connection in held:
        connection.close()
    process = psutil.Process(server.process.pid)
    wait_until(lambda: process.cpu_percent(0.3) < 5, 10)
    assert server.http.post("chat/completions", json=CHAT).is_success


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline


@pytest.mark.slow
def test_a_thousand_requests_leave_memory_flat(folder, machine, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    def request(number):
        chance = random.Random(number)
        body = CHAT | {
            "model": chance.choice(["one", "two"]),
            "messages": [user(f"{number} sea " * chance.randint(1, 30))],
        }
        kind = number % 8
        if kind == 0:
            assert_refused(server.http.post("chat/completions", json=body | chance.choice(BAD_CHATS[:-1])[0]), 400)
        elif kind == 1:
            assert_refused(server.http.post("chat/completions", content=b" " * (3 << 20)), 413)
        elif kind == 2:  # The client leaves before it has sent its body.
            raw_request(server.port, body | {"max_tokens": 900, "stream": True}, 9999).close()
        elif kind == 3:  # The client leaves in the middle of a stream.
            with raw_request(server.port, body | {"max_tokens": 900, "stream": True}) as connection:
                assert connection.recv(99).startswith(b"HTTP/1.1 200")
        elif kind == 4:
            server.client.embeddings.create(model=body["model"], input=body["messages"][0]["content"])
        else:
            assert server.client.chat.completions.create(**body).usage.completion_tokens

    with (
        serving(folder / "one", folder / "two", *runs.machine_words(machine)) as server,
        ThreadPoolExecutor(16) as pool,
    ):
        sizes = []
        for start in range(0, 1250, 250):
            list(pool.map(request, range(start, start + 250)))
            time.sleep(3)  # For the idle server to trim its heap.
            sizes.append(psutil.Process(server.process.pid).memory_info().rss >> 20)
        print("MiB after each 250 requests:", sizes)
        assert sizes[-1] - sizes[0] < 32
        assert_sixteen_clients_get_their_own_answers(server, folder, machine)


@pytest.mark.slow
def test_a_key_is_needed_if_one_is_set_and_on_any_other_address(llama, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("MACFT_API_KEY", raising=False)
    assert runs.macft_cli("serve", llama, "--host", "0.0.0.0").refused("MACFT_API_KEY")
    with serving(llama, key="open-sesame") as server:
        assert [model.id for model in server.client.models.list()] == [llama.name, "base"]
        for value in ("", "Bearer wrong", "open-sesame", "Bearer é".encode()):
            assert_refused(server.http.get("models", headers={"Authorization": value}), 401)
        assert runs.macft_cli("serve", llama, "--port", server.port).refused("--port")


@pytest.mark.slow
def test_sources_that_cannot_share_a_base_are_refused(train, tiny_model, tmp_path):
    run = train(train__steps=1)
    rows = samples.chats(4)
    cases = {
        "different base models": tiny_model("qwen3"),
        "quantize=none": train(train__steps=1, quantize=4, data__train=rows),
        "is taken": run,
    }
    for phrase, other in cases.items():
        assert runs.macft_cli("serve", run, other, "--port", 0).refused(phrase)


@pytest.mark.slow
def test_a_tagger_is_served_for_a_text_of_any_length(tmp_path):
    tagger = tagging.make_tagger(tmp_path / "tagger")
    texts = ["Mara flew to Oslo", "Ana left." + " " * 40_000 + "Mara flew to New York. " * 60]
    with macft.load(tagger) as model:
        expected = model.predict(texts)
    with serving(tagger) as server:
        body = {"model": server.client.models.list().data[0].id, "input": texts, "min_confidence": 0.3}
        items = server.http.post("/classify", json=body).json()["data"]
    assert not any(item["truncated"] for item in items)
    assert expected[1]["entities"][-1]["end"] > len(texts[1]) - 100
    for item, prediction in zip(items, expected, strict=True):
        confident = [entity for entity in prediction["entities"] if entity["confidence"] >= 0.3]
        assert item["entities"] == [pytest.approx(entity, abs=1e-4) for entity in confident]
        assert item["abstained"] == (confident != prediction["entities"])
