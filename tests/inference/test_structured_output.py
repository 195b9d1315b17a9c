"""Answers and tool calls fit their schemas. jsonschema is the judge."""

import json
import random

import jsonschema
import numpy as np
import pytest

import macft
from macft.backends.decoding.sampling import Sampling
from macft.data.chat.replies import ReplyParser
from macft.inference.generation.generator import generate_in_order
from macft.inference.structured.replies import ReplyConstraints
from macft.inference.structured.schemas import read_schema
from macft.inference.structured.tool_calls import AllowedCalls
from tests.support import runs, templates, tiny
from tests.support.samples import assistant, user

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}
BOOKING = {
    "type": "object",
    "properties": {
        "port": {"type": "string", "minLength": 2, "maxLength": 8},
        "deck": {"type": "string", "enum": ["a", "a b", "12"]},
        "day": {"type": "string", "format": "date"},
        "note": {"type": ["string", "null"], "maxLength": 3},
        "crew": {"type": "array", "items": {"$ref": "#/$defs/person"}, "maxItems": 2},
        "paid": {"type": "boolean"},
    },
    "required": ["deck", "crew"],
    "additionalProperties": False,
    "$defs": {"person": PERSON},
}
FUNCTIONS = [{"name": "book", "parameters": BOOKING, "strict": True}, {"name": "book_all", "strict": True}]


def random_schema(rng, depth=0):
    """Returns a schema whose values are all of bounded size, apart from the digits of a number."""
    low = rng.randint(-50, 50)
    leaves = [
        {"type": "string", "minLength": rng.randint(0, 2), "maxLength": rng.randint(2, 6)},
        {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{1,3}$"},
        {"type": "string", "format": "date"},
        {"type": "integer", "minimum": low, "maximum": low + rng.randint(0, 999)},
        {"type": "number", "minimum": 0, "exclusiveMaximum": 1},
        {"type": "integer"},
        {"type": ["boolean", "null"]},
        {"enum": ["é 😀", 'a "b"\n', 3, None]},
    ]
    kind = rng.choice(["object", "array", "anyOf", "leaf"][: 4 if depth else 2]) if depth < 2 else "leaf"
    if kind == "leaf":
        return rng.choice(leaves)
    if kind == "array":
        return {"type": "array", "items": random_schema(rng, depth + 1), "minItems": rng.randint(0, 2), "maxItems": 2}
    if kind == "anyOf":
        return {"anyOf": [random_schema(rng, depth + 1) for _ in range(2)]}
    keys = rng.sample(["id", "a b", "größe", "x"], rng.randint(1, 3))
    properties = {key: random_schema(rng, depth + 1) for key in keys}
    return {"type": "object", "properties": properties, "required": keys[: rng.randint(0, 3)]}


def fits(value, schema):
    return jsonschema.Draft202012Validator(schema).is_valid(value)


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", ["byte-level", "sentencepiece"])
def test_a_random_models_answers_fit_random_schemas_beside_free_rows(tokenizer, machine, llama, tmp_path):
    folder = llama
    if tokenizer == "sentencepiece":
        folder = tiny.make_model(tmp_path / "model", tokenizer=tiny.sentencepiece_tokenizer())
    rng = random.Random(tokenizer)
    schemas = [random_schema(rng) for _ in range(24)]
    with macft.load(folder, machine=machine) as model:
        session = model._session
        free = Sampling(12, 1.0, seed=0)
        samplings = [Sampling(900, seed % 2, seed, schema=read_schema(schema)) for seed, schema in enumerate(schemas)]
        completions = [session.new_completion(session.read_prompt("Hi").ids, each) for each in (free, *samplings)]
        unconstrained, *answers = generate_in_order(session.engine, completions)
        assert unconstrained.text == model.generate("Hi", max_tokens=12, temperature=1.0, seed=0)
    for answer, schema in zip(answers, schemas, strict=True):
        assert answer.finish_reason == "stop", (schema, answer.text)
        assert fits(json.loads(answer.text), schema), (schema, answer.text)


def test_generate_and_eval_take_a_schema(llama, tmp_path):
    path = tmp_path / "person.json"
    envelope = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}
    path.write_text(json.dumps(envelope), "utf-8-sig")
    answer = runs.macft_cli("generate", llama, "Who?", "--schema", path, "--json").json["text"]
    assert fits(json.loads(answer), PERSON)

    rows = [{"prompt": "Who?", "completion": answer}]
    with macft.load(llama) as model:
        assert model.generate("Who?", schema=PERSON) == model.generate_all(["Who?"], schema=path)[0] == answer
        assert model.evaluate(rows, schema=PERSON)["score"] == 1
        assert model.evaluate(rows, score="json", max_tokens=4)["score"] == 0
        with pytest.raises(macft.MacftError, match="not finished within 3 tokens"):
            model.generate("Who?", schema=PERSON, max_tokens=3)


def nested_arrays(depth):
    schema = {"type": "null"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


@pytest.mark.parametrize(
    ("schema", "phrase"),
    [
        ({"name": "string", "age": "int"}, "not a JSON Schema"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
        ({"$ref": "other.json"}, "Cannot hold answers"),
        ({"enum": [str(number) for number in range(20_000)]}, "over the limit of 64 KiB"),
        (nested_arrays(5000), "64 levels deep"),
        ('{"type": ', "not valid JSON"),
        ("missing.json", "Cannot read the schema"),
        ([PERSON], "is a JSON object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema, phrase):
    with pytest.raises(macft.MacftError, match=phrase) as raised:
        read_schema(schema)
    assert len(str(raised.value)) < 300


# The grammars, under real chat templates, with no model.


class Turn:
    """An assistant's turn that a test writes, token by token."""

    def __init__(self, name, folder):
        self.template = templates.make_template(templates.template_text(name), folder)
        self.tokenizer = self.template.tokenizer
        self.replies = ReplyParser(self.tokenizer, self.template)
        self.prompt = self.tokenizer.encode_marked([self.template.sample_prompt])[0]
        self.constraints = ReplyConstraints(self.tokenizer, 0, self.template.stops, self.template)

    def for_calls(self, allowed):
        grammar = self.constraints.grammar_of_calls(self.prompt, None, allowed, self.replies)
        return self.constraints.vocabulary.constraint(grammar)

    def is_allowed(self, constraint, text):
        for token in self.tokenizer.encode_inside([text])[0]:
            if not np.unpackbits(constraint.mask(), bitorder="little")[token]:
                return False
            assert constraint.consume(token) is None
        return True

    def random_ending(self, constraint, rng):
        """Writes random tokens until a stop token. Markers and punctuation are favoured, so that it soon ends."""
        bytes_of = self.constraints.vocabulary.bytes_of
        markers = set(self.constraints.vocabulary.markers.values())
        tokens = []
        while len(tokens) < 2000:
            allowed = np.flatnonzero(np.unpackbits(constraint.mask(), bitorder="little")).tolist()
            marker_weight = 400 if len(allowed) > 20 else 1  # It ends a string, and would also begin call after call.
            weights = [marker_weight if t in markers else 1 if bytes_of(t).isalpha() else 4 for t in allowed]
            (token,) = rng.choices(allowed, weights)
            assert constraint.consume(token) is None
            if token in self.template.stops:
                return self.tokenizer.decode(tokens)
            tokens.append(token)
        raise AssertionError(self.tokenizer.decode(tokens))

    @property
    def reasoning(self):
        """A block of reasoning that has what would be JSON or a call, were it not in there."""
        tags = self.template.tags
        if not tags or tags.leaves_closed(self.template.sample_prompt):
            return ""
        opening = "" if self.template.prompt_opens_reasoning else tags.opening
        return f'{opening}Well, {{"name": ] 1234567890123456789012345678 > 2.\n{tags.closing}'


QUICK = ("qwen3", "qwen3_5_think")


@pytest.mark.slow_except(*QUICK)
@pytest.mark.parametrize("name", [name for name in templates.NAMES if not name.startswith("llava")])
def test_replies_fit_under_every_template_and_reasoning_stays_free(name, tmp_path):
    turn = Turn(name, tmp_path)
    rng = random.Random(name)

    def finished(constraint, beginning, tools=None):
        assert turn.is_allowed(constraint, beginning), beginning
        text = beginning + turn.random_ending(constraint, rng)
        return turn.replies.read(turn.prompt, text, tools), text

    beginning = turn.reasoning or turn.template.final_channel_header
    reply, text = finished(turn.constraints.for_answer(turn.prompt, read_schema(PERSON)), beginning + "{")
    assert fits(json.loads(reply.content), PERSON), text
    assert ("Well" in reply.reasoning) == bool(turn.reasoning)

    parser = turn.replies.tool_call_parser
    if not parser:
        return
    opening = parser.opening if turn.template.tags else parser.prefill.strip()
    for is_required in (True, True, False):
        allowed = AllowedCalls(FUNCTIONS, is_required, may_be_several=True)
        if not is_required and turn.template.channels and name != "gptoss":
            with pytest.raises(macft.MacftError, match="needs a tool_choice"):
                turn.for_calls(allowed)
            continue
        beginning = turn.reasoning + ("" if is_required else "Let me see. ") + opening
        reply, text = finished(turn.for_calls(allowed), beginning, allowed.tools_for_parser())
        assert reply.calls, text
        # A stop string may end the reply up to its first call, and nowhere within one.
        after_opening = range(len(beginning.rstrip()), len(text), 7)
        assert not any(
            turn.replies.is_before_calls(turn.prompt, text[:end]) for end in (*after_opening, len(beginning) - 1)
        )
        assert turn.replies.is_before_calls(turn.prompt, turn.reasoning + "Let me see.")
        for call in reply.calls:
            schema = {"book": BOOKING, "book_all": {"const": {}}}[call["name"]]
            assert fits(call["arguments"], schema), text

    counts = {"type": "object", "additionalProperties": {"enum": [1, "2"]}}
    allowed = AllowedCalls([{"name": "count", "parameters": counts, "strict": True}], True, may_be_several=False)
    reply, text = finished(turn.for_calls(allowed), turn.reasoning + opening, allowed.tools_for_parser())
    assert [fits(call["arguments"], counts) for call in reply.calls] == [True], text


@pytest.mark.slow_except(*QUICK)
@pytest.mark.parametrize("name", [*QUICK, "gemma4", "glm4moe", "gptoss", "llama3_1", "mistral_nemo", "plain-tools"])
def test_a_call_as_the_template_writes_it_is_allowed_and_a_wrong_one_is_not(name, tmp_path):
    turn = Turn(name, tmp_path)
    properties = {"at": {"type": "string"}, "hours": {"type": "integer", "maximum": 24}}
    parameters = {"type": "object", "properties": properties, "required": ["at"]}
    function = {"name": "tide", "description": "Gives the tide.", "parameters": parameters}

    def is_allowed(is_required, **arguments):
        call = {"name": "tide", "arguments": arguments, "id": "call00000"}
        _, written = templates.trained_runs(turn.template, [user("Hi"), assistant("", tool_calls=[call])], [function])
        allowed = AllowedCalls([function | {"strict": True}], is_required, may_be_several=False)
        return turn.is_allowed(turn.for_calls(allowed), written[0][1])

    for is_required in (True, False):
        assert is_allowed(is_required, at='the "sea" <b>', hours=7) and is_allowed(is_required, at="sea")
        assert not is_allowed(is_required, at="sea", hours=25) and not is_allowed(is_required, hours=7)
    assert turn.is_allowed(turn.for_calls(AllowedCalls([function], False, True)), turn.reasoning + "No {call} today.")


@pytest.mark.slow_except("qwen3_5_think")
@pytest.mark.parametrize("name", ["qwen3_5_think", "gemma4", "glm4moe", "qwen3"])
def test_a_tool_gets_the_arguments_that_its_schema_allows_without_listing_them(name, tmp_path):
    turn = Turn(name, tmp_path)

    def is_allowed(parameters, is_strict=True, **arguments):
        function = {"name": "tide", "description": "Gives the tide.", "parameters": {"type": "object", **parameters}}
        call = {"name": "tide", "arguments": arguments, "id": "call00000"}
        _, written = templates.trained_runs(turn.template, [user("Hi"), assistant("", tool_calls=[call])], [function])
        allowed = AllowedCalls([function | {"strict": is_strict}], True, may_be_several=False)
        _, calls = turn.replies.tool_call_parser.parse(written[0][1], allowed.tools_for_parser())
        assert calls == [{"name": "tide", "arguments": arguments}]
        return turn.is_allowed(turn.for_calls(allowed), written[0][1])

    assert is_allowed({}, at="the sea", größe=7, hours=[1, 2]) and is_allowed({})
    assert not is_allowed({"additionalProperties": False}, at="sea")
    numbers = {"additionalProperties": {"type": "integer"}}
    assert is_allowed(numbers, a=1, b=2) and not is_allowed(numbers, a="sea")
    listed = {"properties": {"at": {"type": "integer"}}}
    extended = listed | {"additionalProperties": True}
    assert is_allowed(extended, at=1, atoll="Bikini") and is_allowed(extended, a="x", atoll=2)
    assert not is_allowed(extended, at="sea") and not is_allowed(listed, at=1, atoll=2)
    assert is_allowed({"$ref": "#/$defs/tide", "$defs": {"tide": listed}}, is_strict=False, at=1)
    assert is_allowed(listed | {"required": ["port"]}, is_strict=False, at=1, port="Hull")


def test_a_tool_that_is_not_strict_is_never_refused_for_its_schema(tmp_path):
    turn = Turn("qwen3_5_think", tmp_path)
    function = {"name": "tag", "parameters": {"properties": {"tags": {"type": "array", "uniqueItems": True}}}}
    assert turn.for_calls(AllowedCalls([function], True, True))
    with pytest.raises(macft.MacftError, match=r"tag to its schema.*uniqueItems"):
        turn.for_calls(AllowedCalls([function | {"strict": True}], True, True))


def test_white_space_and_a_numbers_digits_are_bounded_and_a_strings_digits_are_not(tmp_path):
    turn = Turn("qwen2_5", tmp_path)

    def is_allowed(schema, text):
        return turn.is_allowed(turn.constraints.for_answer(turn.prompt, read_schema(schema)), text)

    assert is_allowed(PERSON, json.dumps({"name": "Ann", "age": 12345678901234567890}, indent=4))
    assert not is_allowed(PERSON, "{\n\n\n") and not is_allowed(PERSON, '{"name": "Ann", "age": 1, "other"')
    assert not is_allowed({"type": "number"}, "0." + "9" * 20) and not is_allowed({"type": "integer"}, "9" * 30)
    assert is_allowed({"type": "string"}, '"' + "9" * 40)
    assert is_allowed({"type": "string", "pattern": "^[0-9a-f]{40}$"}, '"' + "0" * 40)
