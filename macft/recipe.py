"""A run's settings, validated."""

import json
import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from macft.errors import MacftError, suggestion

SCORERS = ("exact", "contains", "number", "json", "f1")
FUNCTION_IN_MEMORY = "(a function given in Python)"
_OPTIONS = "data.template_options"
_NOT_OPTIONS = ("messages", "tools", "documents", "add_generation_prompt", "true", "false", "none", "self", "loop")


def _word(value: Any) -> Any:
    """Lets a keyword be typed in any letter case, and a whole number arrive as text."""
    if isinstance(value, str):
        return int(value) if value.isdecimal() else value.strip().lower()
    return "none" if value is None else value


def _names(value: Any) -> Any:
    """Lets a list be typed as `a,b`, and hold numbers."""
    if isinstance(value, str) and value not in ("all", "auto"):
        return [part.strip() for part in value.split(",")]
    return [str(item) for item in value] if isinstance(value, list | tuple) else value


def _layers(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) and "," in value else _word(value)


def _path(value: Any) -> Any:
    if isinstance(value, list | tuple) and value and isinstance(value[0], str | os.PathLike):
        return [_path(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _column(value: Any) -> Any:
    """Lets a column be named by a number."""
    return [_column(item) for item in value] if isinstance(value, list) else str(value) if type(value) is int else value


def _header(value: Any) -> Any:
    word = str(value).strip().lower()
    return {"none": 0, "false": 0, "no": 0, "true": 1, "yes": 1}.get(word, _word(value))


def _option(value: Any) -> Any:
    """A recipe's scalars arrive as text, and to a template the text "false" would be true."""
    if isinstance(value, dict):
        return {key: _option(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_option(item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"true|false|null|-?(0|[1-9]\d{0,17})(\.\d+)?", value.lower(), re.ASCII):
        return json.loads(value.lower())
    return {"yes": True, "no": False}.get(value.lower(), value) if isinstance(value, str) else value


def _variables(options: dict[str, Any]) -> dict[str, Any]:
    for name in options:
        if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or name.lower() in _NOT_OPTIONS:
            raise ValueError(f"{name[:40]} is no variable that can be set")
    return options


def _held_out(value: Any) -> Any:
    if value is None or value is False or (isinstance(value, str) and value.lower() in ("none", "false")):
        return "none"
    if isinstance(value, str | int | float):
        try:
            share = float(value)
        except ValueError:
            return value
        if not 0 <= share < 1:
            raise ValueError("a share of the training rows lies between 0 and 1")
        return share or "none"
    return _path(value)


def _scorer(value: Any) -> Any:
    if value is None or (isinstance(value, str) and value.strip().lower() in ("none", *SCORERS)):
        return _word(value)
    if callable(value) or value == FUNCTION_IN_MEMORY or re.fullmatch(r".+\.py:\w+", str(value), re.IGNORECASE):
        return value
    raise ValueError("there is no such scorer")


def _scorers(value: Any) -> Any:
    listed = value if isinstance(value, list | tuple) else [value] if callable(value) else str(value).split(",")
    return [own.strip() if isinstance(own, str) else own for own in listed if str(own).strip().lower() != "none"]


def _tokens(value: Any) -> Any:
    listed = value.split(",") if isinstance(value, str) else value
    return (
        list(dict.fromkeys(own.strip() if isinstance(value, str) else own for own in listed))
        if isinstance(listed, list | tuple) and all(isinstance(own, str) for own in listed)
        else value
    )


def _measure(value: Any) -> Any:
    return _word(value).removeprefix("valid_") if isinstance(value, str) and not value.isdecimal() else value


Auto = Literal["auto"]
Word = BeforeValidator(_word)
Names = BeforeValidator(_names)
Column = BeforeValidator(_column)
PathText = Annotated[str, BeforeValidator(_path), Field(min_length=1)]
Positive = Annotated[float, Field(gt=0, le=1e9)]
Share = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(gt=0, le=1_000_000_000)]
Amount = Annotated[float, Field(ge=0, le=1e9)]
AutoCount = Annotated[Auto | Count, Word]
Switch = Annotated[Auto | bool, Word]
_FILES = [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]
Rows = Annotated[Any, BeforeValidator(_path), WithJsonSchema({"anyOf": _FILES})]
HeldOut = Annotated[Any, BeforeValidator(_held_out), WithJsonSchema({"anyOf": [*_FILES, {"type": "number"}]})]
ScorerName = Annotated[Any, BeforeValidator(_scorer), WithJsonSchema({"type": "string"})]
TaskName = Literal["sft", "classify", "multilabel", "dpo", "orpo", "kto", "grpo"]
DType = Literal["float32", "bfloat16", "float16"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class Data(Section):
    train: Rows
    """A file, a list of files, a folder of splits or a data set on the Hub."""
    valid: HeldOut = "auto"
    """A file, a share of `train`, or `none`. `auto` takes the source's validation split, or holds rows out."""
    max_length: Annotated[Auto | Annotated[int, Field(ge=2)], Word] = "auto"
    """The most tokens in an example. `auto` is the model's context, and at most 2,048 for plain text."""
    chat_template: PathText = "auto"
    """`model`, `plain`, `plain-tools`, `raw` or a .jinja file. `auto` is `model`, or `plain` for a base model."""
    template_options: Annotated[dict[str, JsonValue], BeforeValidator(_option), AfterValidator(_variables)] = {}
    """Variables for the chat template, such as `{enable_thinking: false}`. They are saved with the adapter."""
    header: Annotated[Auto | Annotated[int, Field(ge=0, le=10)], BeforeValidator(_header)] = "auto"
    """How many header rows a table has. With 0, its columns are named 1, 2, 3."""
    text_column: Annotated[str, Column] = "auto"
    """The column that holds the text."""
    label_column: Annotated[str | list[str], Column] = "auto"
    """The column that holds the labels, or a list of 0/1 columns."""
    prompt_column: Annotated[str, Column] = "auto"
    """The column that holds the prompt."""
    completion_column: Annotated[str, Column] = "auto"
    """The column that holds the answer."""
    labels: Annotated[Auto | list[str], Names] = "auto"
    """The label names, in the head's order."""
    encoding: str = "auto"
    """The text files' encoding. `auto` reads UTF-8, UTF-16 and Windows-1252."""
    text_unit: Annotated[Literal["auto", "paragraphs", "lines"], Word] = "auto"
    """What makes a row in a .txt file. `auto` is paragraphs if blank lines divide the file, or else lines."""


class Lora(Section):
    rank: Annotated[int, Field(gt=0, le=1024)] = 16
    """The rank of each update."""
    alpha: Positive = 32
    """The update is scaled by `alpha / rank`."""
    dropout: Share = 0.0
    """The share of the adapter's inputs dropped in training."""
    targets: Annotated[Literal["all"] | Annotated[list[str], Field(min_length=1)], Names] = "all"
    """Which linear layers of a block to adapt, such as `[q_proj, v_proj]`."""
    layers: Annotated[
        Literal["all"] | Count | Annotated[list[NonNegativeInt], Field(min_length=1)], BeforeValidator(_layers)
    ] = "all"
    """Which blocks to adapt: `all`, a count of the last ones, or a list of indices."""
    experts: bool = False
    """Also adapt a mixture's routed experts. `targets: all` leaves them and the router alone."""
    init: PathText | None = None
    """A run, PEFT adapter or mlx-lm adapter to start from. Another rank, alpha, targets or layers is refused."""

    @model_validator(mode="after")
    def _experts_without_dropout(self) -> Self:
        if self.experts and self.dropout:
            raise ValueError("lora.experts cannot be used with lora.dropout, as in PEFT")
        return self


class Train(Section):
    epochs: Annotated[float, Field(gt=0, le=1_000_000)] = 3
    """Passes over the data."""
    steps: Count | None = None
    """Optimizer steps, in place of `epochs`."""
    batch_size: Annotated[int, Field(gt=0, le=1_000_000)] = 8
    """Examples per optimizer step, whatever the machine or the number of devices."""
    learning_rate: Annotated[Auto | Amount, Word] = "auto"
    """The peak learning rate. `auto` depends on the task and the model's size."""
    schedule: Annotated[Literal["linear", "cosine", "constant"], Word] = "linear"
    """How the learning rate falls after the warm-up."""
    warmup: Amount = 0.05
    """A share of the run, or whole steps."""
    weight_decay: Amount = 0.0
    """AdamW's weight decay."""
    max_grad_norm: Amount = 1.0
    """The gradient is clipped to this norm. 0 turns clipping off."""
    eval_every: AutoCount = "auto"
    """Steps between evaluations. `auto` is once an epoch, and at least every 500 steps."""
    save_every: AutoCount = "auto"
    """Steps between checkpoints. `auto` saves at each evaluation, and every ten minutes or more."""
    patience: Annotated[Literal["auto", "none"] | PositiveInt, Word] = "none"
    """Stop after this many evaluations with no new best, by `best_by`."""
    score: ScorerName = "none"
    """Score generated answers at each evaluation: `exact`, `contains`, `number`, `json`, `f1` or `FILE.py:NAME`."""
    best_by: Annotated[str, BeforeValidator(_measure)] = "auto"
    """What chooses the checkpoint, such as `macro_f1`. `auto` is `score` if set, else GRPO's `reward`, or `loss`."""
    max_new_tokens: Count = 256
    """The most tokens in a generated answer."""
    class_weights: Annotated[Literal["none", "balanced"] | dict[str, Positive], Word] = "none"
    """For classifiers and KTO: `balanced`, or a weight by label name."""
    threshold: Annotated[Auto | Annotated[float, Field(gt=0, lt=1)], Word] = 0.5
    """The score from which a label applies (multi-label, or the second of two classes). `auto` tunes it."""
    beta: Annotated[Auto | Amount, Word] = "auto"
    """The reward's scale in DPO and KTO, or ORPO's odds weight: `auto` is 0.1. GRPO's KL weight: `auto` is 0."""
    group_size: Annotated[int, Field(ge=2, le=1024)] = 8
    """For GRPO: the answers drawn for each prompt. `batch_size` counts prompts."""
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    """For GRPO: the temperature at which they are drawn."""

    @model_validator(mode="after")
    def _whole_warmup(self) -> Self:
        if self.warmup >= 1 and self.warmup != int(self.warmup):
            raise ValueError("warmup is a share below 1, or whole steps")
        return self


class Machine(Section):
    backend: Annotated[Literal["auto", "mlx", "torch"], Word] = "auto"
    """`auto` tries MLX on Metal, torch on CUDA, MPS and the CPU, and last MLX on the CPU."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?|mps|gpu)$"), Word] = "auto"
    """`cpu`, `cuda`, `cuda:1`, `mps`, or `gpu` for MLX."""
    dtype: Annotated[Auto | DType, Word] = "auto"
    """`auto` is bfloat16 on a GPU that has it, float16 on one that does not, and float32 on a CPU."""
    memory: Annotated[Auto | Annotated[ByteSize, Field(ge=1 << 20)], Word] = "auto"
    """A budget such as `6GiB`."""
    micro_batch_tokens: AutoCount = "auto"
    """A cap on the distinct tokens computed at once. A longer example runs alone."""
    recompute: Annotated[Auto | NonNegativeInt | bool, Word] = "auto"
    """Recompute layers in the backward pass to save memory: `true`, `false` or how many."""
    loss_chunk: AutoCount = "auto"
    """How many positions' logits are held at once."""
    offload: Switch = "auto"
    """On CUDA, keep recomputed layers' inputs and the optimizer's moments in host memory."""
    compile: Switch = "auto"
    """Compile layers. `auto` does on Metal, and on CUDA when the run is long enough to repay it."""
    stream: Annotated[Auto | NonNegativeInt | bool, Word] = "auto"
    """Read blocks from disk in each pass: `true`, `false` or how many. `auto` does only if nothing else fits."""
    split: Annotated[Literal["auto", "data", "layers"], Word] = "auto"
    """What several ranks share out: the `data`, or the model's `layers`. `auto` is `data` if the model fits each."""


class Recipe(Section):
    """Everything about a run. Only `model` and `data.train` are required."""

    model: PathText
    """A Hub id, which may end in `@revision`, or a folder, with Hugging Face weights or MLX-quantized ones."""
    task: Annotated[Auto | TaskName, Word] = "auto"
    """`sft`, `classify`, `multilabel`, `dpo`, `orpo`, `kto` or `grpo`. `auto` reads the data, for the first four."""
    method: Annotated[Literal["lora", "dora", "full"], Word] = "lora"
    """`lora`, `dora`, or `full` to train the blocks of `lora.layers` themselves."""
    output: PathText | None = None
    """The run folder. By default `runs/` and the recipe's name, or the model's."""
    seed: Annotated[int, Field(ge=0, lt=1 << 32)] = 0
    """Decides the validation split, the order of the data, the adapter's first values and dropout."""
    quantize: Annotated[Literal["auto", "none", 2, 3, 4, 5, 6, 8], Word] = "auto"
    """`none`, or 2, 3, 4, 5, 6 or 8 bits. `auto` is as stored if packed, else 4 from 2 billion parameters up."""
    new_tokens: Annotated[
        list[Annotated[str, Field(pattern=r"\S", max_length=256)]], BeforeValidator(_tokens), Field(max_length=4096)
    ] = []
    """Strings to add to the vocabulary, whose rows are trained. One that is a token already is only trained."""
    reward: Annotated[list[ScorerName], BeforeValidator(_scorers)] = []
    """For GRPO, and required there: a scorer, or a list of them, which are summed."""
    push: str | None = None
    """A Hub repository, `owner/name`, to upload the adapter to at the end, privately."""
    tensorboard: bool = False
    """Also log to `tensorboard/` in the run folder."""
    data: Data
    lora: Lora = Lora()
    train: Train = Train()
    machine: Machine = Machine()

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**{"data": {}, **settings})
        except ValidationError as error:
            raise _explain(error) from None

    @model_validator(mode="after")
    def _settings_that_go_together(self) -> Self:
        if bool(self.reward) != (self.task == "grpo"):
            raise ValueError("reward applies to task=grpo only" if self.reward else "task=grpo needs a reward")
        if self.method == "dora" and self.lora.experts:
            raise ValueError("lora.experts cannot be used with method=dora, as in PEFT")
        against_full = {
            "quantize": self.quantize not in ("auto", "none"),
            "lora.init": self.lora.init,
            "lora.dropout": self.lora.dropout,
            "lora.targets": self.lora.targets != "all",
            "machine.stream": self.machine.stream not in ("auto", 0),
            "a KL term (train.beta)": self.task == "grpo" and self.train.beta not in ("auto", 0),
        }
        if self.method == "full" and (clash := next(filter(against_full.get, against_full), None)):
            raise ValueError(f"method=full cannot be used with {clash}. Leave that out, or use method=lora")
        return self

    def with_changes(self, changes: dict[str, Any]) -> "Recipe":
        """A copy with the given dotted keys replaced."""
        return Recipe(**nested({**given_settings(self), **changes}))


SECTIONS: dict[str, type[Section]] = {"data": Data, "lora": Lora, "train": Train, "machine": Machine}
KEYS = {key: field for key, field in Recipe.model_fields.items() if key not in SECTIONS} | {
    f"{name}.{key}": field for name, section in SECTIONS.items() for key, field in section.model_fields.items()
}


def flattened(settings: Recipe | dict[str, Any]) -> dict[str, Any]:
    """Settings by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in dict(settings).items():
        if key in SECTIONS and isinstance(value, dict | Section):
            fields = value.model_fields_set if isinstance(value, Section) and isinstance(settings, dict) else None
            flat |= {f"{key}.{name}": item for name, item in dict(value).items() if fields is None or name in fields}
        else:
            flat[str(key)] = value
    return flat


def given_settings(recipe: Recipe) -> dict[str, Any]:
    """By dotted key, those that were not left at their defaults."""
    return flattened({key: getattr(recipe, key) for key in recipe.model_fields_set})


def nested(flat: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `flattened`. Refuses unknown keys."""
    settings: dict[str, Any] = {}
    for key, value in flat.items():
        if key in SECTIONS:
            example = next(known for known in KEYS if known.startswith(f"{key}."))
            raise MacftError(f"{key} is a section, with keys such as {example}.")
        if key.startswith(f"{_OPTIONS}."):
            before = settings.get("data", {}).get("template_options")
            key, value = _OPTIONS, (before if isinstance(before, dict) else {}) | {key[len(_OPTIONS) + 1 :]: value}
        if key not in KEYS:
            raise MacftError(_unknown(key))
        section, _, name = key.rpartition(".")
        (settings.setdefault(section, {}) if section else settings)[name] = value
    return settings


def _unknown(key: str) -> str:
    same_name = [known for known in KEYS if known.rpartition(".")[2] == key.rpartition(".")[2]]
    hint = f" Did you mean {same_name[0]}?" if same_name else suggestion(key, KEYS)
    return f"Unknown recipe key {key}.{hint}"


def _explain(error: ValidationError) -> MacftError:
    """Turns pydantic's report into one line per key."""
    lines: dict[str, str] = {}
    for problem in error.errors():
        path = [str(part) for part in problem["loc"]]
        key = ".".join(path[:2] if path and path[0] in SECTIONS else path[:1])
        if not key:
            lines[key] = f"{problem['msg'].removeprefix('Value error, ')}."
        elif problem["type"] == "missing":
            lines[key] = f"{key} is required. Set it in the recipe, or add {key}=... to the command."
        elif problem["type"] == "extra_forbidden":
            lines[key] = _unknown(key)
        elif key not in KEYS:
            lines[key] = f"{key}: {problem['msg'].removeprefix('Value error, ')}."
        else:
            # A value is tried against each form that the key takes: the bound that it broke says the most.
            broke_rule = problem["type"].startswith(("greater", "less", "value_error", "finite"))
            reason = f" ({problem['msg'].removeprefix('Value error, ').lower()})" if broke_rule else ""
            if reason or key not in lines:
                lines[key] = f"{key} cannot be {str(problem['input'])[:80]!r}{reason}. {KEYS[key].description}"
    return MacftError("\n".join(lines.values()))
