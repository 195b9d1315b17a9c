"""The recipe: every setting of a run, with its type, default and validation.

Each field's docstring is its description in docs/reference/recipe.md, in `macft schema` and in error messages.
A test keeps the page equal to them.
"""

from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin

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
    model_validator,
)
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from macft.errors import MacftError, suggestion
from macft.recipe_sources import BadSource
from macft.recipe_values import (
    Auto,
    BoolOrAuto,
    Columns,
    Count,
    CountOrAuto,
    DType,
    Keyword,
    LayerIndices,
    Names,
    NewToken,
    NonNegative,
    PathText,
    Positive,
    ScorerSetting,
    SearchPrompt,
    TrackerDestination,
    TrainingSource,
    UnknownScorer,
    ValidationSource,
    check_template_variables,
    did_you_mean,
    parse_header,
    parse_layers,
    parse_metric_name,
    parse_new_tokens,
    parse_scorers,
    parse_template_options,
)

# The tasks are defined in macft/tasks/, which lies above this module in the import layers.
TaskName = Literal[
    "sft", "classify", "multilabel", "regress", "tag", "embed", "rerank", "dpo", "orpo", "kto", "grpo", "distill"
]
DEFAULT_THRESHOLD = 0.5
DESTINATION_KEYS = ("output", "push", "tensorboard", "wandb", "mlflow")
"""The keys that say where a run's results and logs go. They have no effect on what it learns."""
DEFAULT_SCALE = 20.0

Settings = dict[str, Any]
"""Recipe values by key, as in `{"lora.rank": 8}`, or by section and then key. Each key has a type of its own."""

_TEMPLATE_OPTIONS_KEY = "data.template_options"


class Section(BaseModel):
    """An immutable group of settings that refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def __pydantic_init_subclass__(cls, **_: object) -> None:
        """Joins the lines of each field's docstring, for messages and tables."""
        for field in cls.model_fields.values():
            if field.description:
                field.description = " ".join(field.description.split())


class Data(Section):
    """Where the rows come from, and how they are read."""

    train: TrainingSource
    """The training data: a file, a folder of splits or of documents, a data set on the Hub, or a list of these. In a
    list, `{path: b.jsonl, repeat: 3}` says how often a source's rows occur in an epoch, and 0.2 is a fifth of them."""
    valid: ValidationSource = "auto"
    """The validation data: a file, a fraction of the training rows to hold out, or `none`. `auto` uses the validation
    split of `data.train` if it has one, and otherwise holds rows out."""
    max_length: Annotated[Auto | Annotated[int, Field(ge=2)], Keyword] = "auto"
    """The maximum number of tokens in an example. `auto` is the model's context length, and at most 2,048 for plain
    text."""
    chat_template: PathText = "auto"
    """The chat template: `model`, `plain`, `plain-tools`, `raw` or a .jinja file. `auto` is the model's own, or `plain`
    for a base model."""
    template_options: Annotated[
        dict[str, JsonValue],
        BeforeValidator(parse_template_options),
        AfterValidator(check_template_variables),
    ] = {}
    """Variables for the chat template, such as `{enable_thinking: false}`. They are saved with the adapter."""
    header: Annotated[Auto | Annotated[int, Field(ge=0, le=10)], BeforeValidator(parse_header)] = "auto"
    """The number of header rows in a table. With 0, the columns are named 1, 2, 3 and so on."""
    text_column: Annotated[str, Columns] = "auto"
    """The column that holds the text."""
    pair_column: Annotated[str, Columns] = "auto"
    """The column that holds the second text of a pair, or the passage that answers a query."""
    label_column: Annotated[str | list[str], Columns] = "auto"
    """The column that holds the labels, or a list of 0/1 columns. For regression, the column or columns of numbers."""
    prompt_column: Annotated[str, Columns] = "auto"
    """The column that holds the prompt."""
    completion_column: Annotated[str | Annotated[list[str], Field(min_length=1)], Columns] = "auto"
    """The column that holds the answer, or a list of columns that together make it, as a JSON object."""
    image_column: Annotated[str | list[str], Columns] = "auto"
    """The column that holds each row's images, or a list of such columns. With `none`, no image is read."""
    image_size: Annotated[Auto | Annotated[int, Field(ge=1, le=8192)], Keyword] = "auto"
    """The longest side of an image as the model sees it, in pixels. `auto` is what the model's processor does."""
    query_prompt: SearchPrompt = "auto"
    """The text that an embedding model puts before each query, such as `"query: "`. `auto` is the model's own."""
    document_prompt: SearchPrompt = "auto"
    """The text that an embedding model puts before each passage. `auto` is the model's own."""
    labels: Annotated[Auto | list[str], Names] = "auto"
    """The label names, in the order of the classifier's outputs."""
    encoding: str = "auto"
    """The encoding of text files. `auto` reads UTF-8, UTF-16 and Windows-1252."""
    text_unit: Annotated[Literal["auto", "paragraphs", "lines", "documents"], Keyword] = "auto"
    """Whether the rows of a .txt file are its `paragraphs` or its `lines`, or with `documents` each file is one row.
    `auto` takes documents beside Markdown, HTML, PDF or Word files, and else paragraphs if blank lines divide the
    file."""

    @property
    def answer_column(self) -> str:
        """The column in which a row has its answer once it is read. Several in `completion_column` become one."""
        if isinstance(self.completion_column, str):
            return self.completion_column
        return " + ".join(self.completion_column)


class Lora(Section):
    """The shape of the adapter, and what it starts from."""

    rank: Annotated[int, Field(gt=0, le=1024)] = 16
    """The rank of the LoRA matrices."""
    alpha: Positive = 32
    """The LoRA update is scaled by `alpha / rank`."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The dropout probability for the adapter's inputs."""
    targets: Annotated[Literal["all"] | Annotated[list[str], Field(min_length=1)], Names] = "all"
    """The linear layers to adapt in each block, such as `[q_proj, v_proj]`."""
    layers: Annotated[Literal["all"] | Count | LayerIndices, BeforeValidator(parse_layers)] = "all"
    """The blocks to adapt: `all`, a number N for the last N, or a list of indices."""
    experts: bool = False
    """Whether to adapt the routed experts of a mixture-of-experts model too. `targets: all` covers neither them nor the
    router."""
    vision: bool = False
    """Whether to adapt every linear layer of the vision tower and its projector too. Each image is then encoded anew in
    each step. `dropout` does not apply there."""
    init: PathText | None = None
    """A run, PEFT adapter or mlx-lm adapter to start from. Its rank, alpha, targets and layers are kept, and a recipe
    that sets different ones is refused."""

    @model_validator(mode="after")
    def _refuse_experts_with_dropout(self) -> Self:
        if self.experts and self.dropout:
            raise ValueError("lora.experts cannot be used with lora.dropout, as in PEFT")
        return self


class Train(Section):
    """The optimizer and its schedule, evaluation, and the settings of particular tasks."""

    epochs: Annotated[float, Field(gt=0, le=1_000_000)] = 3
    """The number of passes over the training data."""
    steps: Count | None = None
    """The number of optimizer steps. If set, it takes the place of `epochs`."""
    batch_size: Annotated[int, Field(gt=0, le=1_000_000)] = 8
    """The number of examples in an optimizer step, summed over all micro-batches and devices. For `embed` it counts
    rows, and is 32 by default."""
    group_by_prefix: BoolOrAuto = "auto"
    """Whether examples whose prompts have a long prefix in common, such as questions about one document, are put into
    the same step, which computes it once. `auto` is `true`, except that a stored run keeps its order."""
    learning_rate: Annotated[Auto | NonNegative, Keyword] = "auto"
    """The peak learning rate. `auto` depends on the task and the model's size."""
    schedule: Annotated[Literal["linear", "cosine", "constant"], Keyword] = "linear"
    """The learning rate schedule after the warm-up: `linear`, `cosine` or `constant`."""
    warmup: NonNegative = 0.05
    """The length of the warm-up: a fraction of the run if below 1, and otherwise a number of steps."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay."""
    max_grad_norm: NonNegative = 1.0
    """The gradient is clipped to this norm. 0 turns clipping off."""
    eval_every: CountOrAuto = "auto"
    """The number of steps between evaluations. `auto` evaluates once an epoch, and at least every 500 steps."""
    save_every: CountOrAuto = "auto"
    """The number of steps between checkpoints. `auto` saves at each evaluation, and between them at intervals of ten
    minutes or more."""
    patience: Annotated[Literal["auto", "none"] | PositiveInt, Keyword] = "none"
    """Training stops early after this many evaluations in which the `best_by` metric has not improved."""
    score: ScorerSetting = "none"
    """A scorer for answers that are generated at each evaluation: `exact`, `contains`, `number`, `json`, `f1` or
    `FILE.py:NAME`."""
    best_by: Annotated[str, BeforeValidator(parse_metric_name)] = "auto"
    """The validation metric that chooses the best checkpoint, such as `macro_f1`. `auto` is `score` if a scorer is set,
    `reward` for GRPO, `f1` for tags, `ndcg` for search, and otherwise `loss`."""
    max_new_tokens: Count = 256
    """The maximum number of tokens in a generated answer."""
    replay: Annotated[float, Field(ge=0, le=0.9)] = 0.0
    """The share of each epoch's examples that are general prompts with the untuned model's own answers, such as 0.2. It
    keeps a chat model from forgetting."""
    class_weights: Annotated[Literal["none", "balanced"] | dict[str, Positive], Keyword] = "none"
    """The labels' weights in the loss, for classifiers and KTO: `balanced`, or a mapping from label names to
    weights."""
    threshold: Annotated[Auto | Annotated[float, Field(gt=0, lt=1)], Keyword] = DEFAULT_THRESHOLD
    """The probability from which a label is predicted, in multi-label classification or for the second of two classes.
    `auto` tunes it on the validation data."""
    calibrate: BoolOrAuto = "auto"
    """Whether to calibrate a classifier's probabilities on the validation data, by a temperature that is folded into
    the result's head. `auto` is `true`, except that a stored run stays as it began."""
    beta: Annotated[Auto | NonNegative, Keyword] = "auto"
    """In DPO and KTO, the scale of the implicit reward. In ORPO, the weight of the odds-ratio term. In GRPO, the weight
    of the KL penalty. `auto` is 0 for GRPO, and 0.1 for the others."""
    group_size: Annotated[int, Field(ge=2, le=1024)] = 8
    """The number of completions that GRPO samples for each prompt. `batch_size` then counts prompts."""
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    """The temperature at which GRPO samples completions."""
    scale: Annotated[float, Field(gt=0, le=1000)] = DEFAULT_SCALE
    """The factor on cosine similarities in the loss of `embed`, which is the inverse of its temperature."""
    negatives: Annotated[int, Field(ge=1, le=255)] = 4
    """The most negatives that a reranker ranks beside a positive in one example, and how many are mined for a row that
    has none."""

    @model_validator(mode="after")
    def _refuse_fractional_warmup_steps(self) -> Self:
        if self.warmup >= 1 and self.warmup != int(self.warmup):
            raise ValueError("warmup is a fraction below 1, or a whole number of steps")
        return self


class Machine(Section):
    """How a run is computed. These settings never change what it learns."""

    backend: Annotated[Literal["auto", "mlx", "torch"], Keyword] = "auto"
    """The framework: `mlx` or `torch`. `auto` tries MLX on Metal, then torch on CUDA, MPS and the CPU, and last MLX on
    the CPU."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?|mps|gpu)$"), Keyword] = "auto"
    """The device: `cpu`, `cuda`, `cuda:1` and so on, `mps`, or `gpu` for MLX."""
    dtype: Annotated[Auto | DType, Keyword] = "auto"
    """The dtype to compute in. `auto` is bfloat16 on a GPU that has it, float16 on one that does not, and float32 on a
    CPU."""
    memory: Annotated[Auto | Annotated[ByteSize, Field(ge=1 << 20)], Keyword] = "auto"
    """The memory budget, such as `6GiB`."""
    micro_batch_tokens: CountOrAuto = "auto"
    """The maximum number of tokens in a micro-batch, counting a shared prefix once. A longer example runs alone."""
    recompute: Annotated[Auto | NonNegativeInt | bool, Keyword] = "auto"
    """Gradient checkpointing, which saves memory by recomputing layers in the backward pass: `true`, `false` or the
    number of layers."""
    loss_chunk: CountOrAuto = "auto"
    """The number of positions whose logits are held in memory at once."""
    offload: BoolOrAuto = "auto"
    """Whether to keep the inputs of recomputed layers and the optimizer's moments in host memory, on CUDA."""
    compile: BoolOrAuto = "auto"
    """Whether to compile the layers. `auto` compiles on Metal, and on CUDA if the run is long enough to gain by it."""
    stream: Annotated[Auto | NonNegativeInt | bool, Keyword] = "auto"
    """Whether to read blocks from disk in each pass: `true`, `false` or the number of blocks. `auto` streams only if
    nothing else fits."""
    split: Annotated[Literal["auto", "data", "layers"], Keyword] = "auto"
    """How several ranks share the work: `data` for data parallelism, or `layers` for pipeline parallelism. `auto` is
    `data` if the model fits on each rank."""


class Recipe(Section):
    """All the settings of a run. Only `model` and `data.train` are required."""

    model: PathText
    """The model to tune: a Hub id, which may end in `@revision`, or a folder. Its weights may be in Hugging Face's
    format or quantized by MLX."""
    task: Annotated[Auto | TaskName, Keyword] = "auto"
    """What to train for: `sft`, `classify`, `multilabel`, `regress`, `tag`, `embed`, `rerank`, `dpo`, `orpo`, `kto`,
    `grpo` or `distill`. `auto` infers `sft`, `classify`, `multilabel`, `regress`, `tag`, `embed` or `dpo` from the
    data."""
    teacher: PathText | None = None
    """What to learn from, which `distill` requires: a model, a run or an adapter with the vocabulary of `model`."""
    method: Annotated[Literal["lora", "dora", "full"], Keyword] = "lora"
    """The tuning method: `lora`, `dora`, or `full` to train all the weights of the blocks in `lora.layers`."""
    output: PathText | None = None
    """The run folder. By default it is in `runs/`, and is named after the recipe file or else the model."""
    seed: Annotated[int, Field(ge=0, lt=1 << 32)] = 0
    """The random seed for the validation split, the order of the data, the adapter's initial values and dropout."""
    quantize: Annotated[Literal["auto", "none", 2, 3, 4, 5, 6, 8], Keyword] = "auto"
    """The bits to quantize the base model to: 2, 3, 4, 5, 6, 8 or `none`. `auto` leaves a quantized model as it is
    stored, and takes 4 bits for any other with 2 billion parameters or more."""
    new_tokens: Annotated[list[NewToken], BeforeValidator(parse_new_tokens), Field(max_length=4096)] = []
    """Tokens to add to the vocabulary, whose embeddings are trained. One that is already in the vocabulary only has its
    embedding trained."""
    reward: Annotated[list[ScorerSetting], BeforeValidator(parse_scorers)] = []
    """The reward, which GRPO requires: a scorer, or a list of scorers whose results are added."""
    push: str | None = None
    """A Hub repository, as `owner/name`, that the adapter is uploaded to privately when training ends."""
    tensorboard: bool = False
    """Whether to write TensorBoard logs too, to `tensorboard/` in the run folder."""
    wandb: TrackerDestination = None
    """A project on Weights & Biases to log to, as `PROJECT` or `TEAM/PROJECT`."""
    mlflow: TrackerDestination = None
    """An MLflow experiment to log to."""
    data: Data
    lora: Lora = Lora()
    train: Train = Train()
    machine: Machine = Machine()

    def __init__(self, /, **settings: object) -> None:
        # With an empty section, the error names the missing `data.train` and not just `data`.
        settings.setdefault("data", {})
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise MacftError(_explain(error)) from None

    @model_validator(mode="after")
    def _refuse_what_the_method_cannot_do(self) -> Self:
        """Checks the settings against `method`. `Task.check_recipe` checks them against the task."""
        if self.method == "dora" and self.lora.experts:
            raise ValueError("lora.experts cannot be used with method=dora, as in PEFT")
        if self.method == "full":
            adapter_only_settings = {
                "quantize": self.quantize not in ("auto", "none"),
                "lora.init": self.lora.init is not None,
                "lora.dropout": self.lora.dropout > 0,
                "lora.targets": self.lora.targets != "all",
                "machine.stream": self.machine.stream not in ("auto", 0),
            }
            for key, is_set in adapter_only_settings.items():
                if is_set:
                    raise ValueError(f"method=full cannot be used with {key}. Leave that out, or use method=lora")
        return self

    def with_changes(self, changes: Settings) -> "Recipe":
        """Returns a copy with these dotted keys replaced."""
        return Recipe(**nested(explicit_settings(self) | changes))


SECTIONS: dict[str, type[Section]] = {"data": Data, "lora": Lora, "train": Train, "machine": Machine}


def _fields_by_dotted_key() -> dict[str, FieldInfo]:
    fields = {key: field for key, field in Recipe.model_fields.items() if key not in SECTIONS}
    for section_name, section in SECTIONS.items():
        for key, field in section.model_fields.items():
            fields[f"{section_name}.{key}"] = field
    return fields


KEYS = _fields_by_dotted_key()
"""Every setting's pydantic field, by dotted key."""


def flattened(settings: Recipe | Settings) -> Settings:
    """Returns settings by dotted key.

    A `Recipe` gives every key. A `Section` inside a dict gives only the keys that were set explicitly.
    """
    flat: Settings = {}
    for key, value in dict(settings).items():
        if key not in SECTIONS or not isinstance(value, dict | Section):
            flat[str(key)] = value
            continue
        section_values = dict(value)
        if isinstance(value, Section) and isinstance(settings, dict):
            section_values = {name: item for name, item in value if name in value.model_fields_set}
        for name, item in section_values.items():
            flat[f"{key}.{name}"] = item
    return flat


def explicit_settings(recipe: Recipe) -> Settings:
    """Returns the settings that were set and not left to their defaults, by dotted key."""
    return flattened({key: getattr(recipe, key) for key in recipe.model_fields_set})


def nested(flat: Settings) -> Settings:
    """Groups dotted keys into sections, which undoes `flattened`. It refuses unknown keys."""
    settings: Settings = {}
    for key, value in flat.items():
        if key in SECTIONS:
            example = next(known for known in KEYS if known.startswith(f"{key}."))
            raise MacftError(f"{key} is a section, with keys such as {example}.")
        if key.startswith(f"{_TEMPLATE_OPTIONS_KEY}."):
            _set_template_option(settings, key.removeprefix(f"{_TEMPLATE_OPTIONS_KEY}."), value)
            continue
        if key not in KEYS:
            raise MacftError(_unknown_key_message(key))
        section, _, name = key.rpartition(".")
        if section:
            settings.setdefault(section, {})[name] = value
        else:
            settings[name] = value
    return settings


def _set_template_option(settings: Settings, name: str, value: object) -> None:
    """Applies `data.template_options.NAME=VALUE` to nested settings, and keeps the other options."""
    data = settings.setdefault("data", {})
    options = data.get("template_options")
    if not isinstance(options, dict):
        options = {}
    data["template_options"] = options | {name: value}


def _explain(error: ValidationError) -> str:
    """Turns pydantic's report into one line for each key."""
    lines: dict[str, str] = {}
    for problem in error.errors():
        key = _key_of(problem)
        complaint = problem["msg"].removeprefix("Value error, ")
        if not key:  # Several settings do not go together.
            lines[key] = f"{complaint}."
        elif problem["type"] == "missing":
            lines[key] = f"{key} is required. Set it in the recipe, or add {key}=... to the command."
        elif problem["type"] == "extra_forbidden":
            lines[key] = _unknown_key_message(key)
        elif key not in KEYS:  # It concerns a whole section.
            lines[key] = f"{key}: {complaint}."
        elif isinstance(problem.get("ctx", {}).get("error"), UnknownScorer | BadSource):
            lines[key] = f"{key}: {complaint}"
        elif problem["type"].startswith(("greater", "less", "value_error", "finite")):
            # A value is tried against each form that its key takes. A bound or rule that it broke says the most.
            lines[key] = _bad_value_message(key, str(problem["input"]), reason=complaint.lower())
        elif key not in lines:
            lines[key] = _bad_value_message(key, str(problem["input"]))
    return "\n".join(lines.values())


def _key_of(problem: ErrorDetails) -> str:
    """Returns the dotted key that an error concerns, without the union member or list index that pydantic adds."""
    path = [str(part) for part in problem["loc"]]
    if path and path[0] in SECTIONS:
        return ".".join(path[:2])
    return ".".join(path[:1])


def _unknown_key_message(key: str) -> str:
    """Says that there is no such key. It suggests one with the same name in another section, or else the nearest."""
    name = key.split(".")[-1]
    for known_key in KEYS:
        if known_key.split(".")[-1] == name:
            return f"Unknown recipe key {key}. Did you mean {known_key}?"
    return f"Unknown recipe key {key}.{suggestion(key, KEYS)}"


def _bad_value_message(key: str, value: str, reason: str = "") -> str:
    """Says that a key cannot have this value, and lists its choices or else gives its description."""
    value = value[:80]
    choices = _choices_of(KEYS[key].annotation)
    if not choices:
        bracketed_reason = f" ({reason})" if reason else ""
        return f"{key} cannot be {value!r}{bracketed_reason}. {KEYS[key].description}"

    hint = did_you_mean(value, choices)
    if key in ("task", "method"):  # These keys are nouns for their values.
        return f"Unknown {key} {value!r}.{hint} The {key}s are {', '.join(choices)}."
    return f"Unknown {key} value {value!r}.{hint} The choices are {', '.join(choices)}."


def _choices_of(annotation: object) -> list[str]:
    """Returns all the values of a `Literal` or a union of them. For any other type it returns none."""
    members = get_args(annotation) if get_origin(annotation) is Union else (annotation,)
    choices = []
    for member in members:
        if get_origin(member) is not Literal:
            return []
        choices += [str(choice) for choice in get_args(member)]
    return choices
