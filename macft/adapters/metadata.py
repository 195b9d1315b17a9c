"""`AdapterMetadata`: macft.json, and what stands in for it where another tool made the adapter or the model."""

from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path

from macft.adapters.adapter import Adapter
from macft.adapters.classifier_head import head_layers
from macft.adapters.single_output import cross_encoder_activation, is_sigmoid
from macft.errors import MacftError
from macft.files import read_json
from macft.json_types import JsonObject
from macft.models.base import BaseModel
from macft.models.identity import BaseRecord
from macft.models.outputs import ModelOutput
from macft.models.sentence_modules.modules import SentenceModules
from macft.models.spec import ModelSpec
from macft.notices import notice
from macft.ownership.records import METADATA

FORMAT = 1
"""The version of macft.json and run.json."""

UNNAMED_OUTPUT = ["LABEL_0"]
"""The labels that transformers gives a head with one output, unless they are set."""


@dataclass(frozen=True)
class AdapterMetadata:
    """What macft must know of an adapter or a tuned model, and PEFT's files do not hold. It is stored as macft.json."""

    task: str = "sft"
    output: ModelOutput = field(default=ModelOutput.LOG_PROBS, kw_only=True)
    """The task's `Task.output`."""
    quantize: int | None = None
    """The bits to which the base was quantized in training."""
    labels: list[str] | None = None
    pooling: str | None = None
    pad_token_id: int | None = None
    threshold: float = 0.5
    """The probability from which a label applies, where several may."""
    confidence_scale: float = field(default=1.0, kw_only=True)
    confidence_offsets: list[float] | None = field(default=None, kw_only=True)
    """After training with class weights, a classifier's confidence comes from scale * logits + offsets."""
    target_stds: list[float] | None = field(default=None, kw_only=True)
    """For regression, each target's standard deviation in the training data, in which the loss is measured."""
    applies_sigmoid: bool = field(default=True, kw_only=True)
    """For a reranker, whether a score is its logit's sigmoid, and not the logit itself."""
    has_pairs: bool | None = field(default=None, kw_only=True)
    """Whether its head judges pairs of texts. It is None where that is not known, or does not apply."""
    has_images: bool = field(default=False, kw_only=True)
    """Whether some of the rows that it was tuned on had images."""
    max_length: int | None = None
    chat: bool | None = None
    """Whether prompts go through the chat template. It is False after training on plain text, and None if unknown."""
    recipe: JsonObject = field(default_factory=dict)
    """The settings of the run, with no local path."""
    metrics: dict[str, float] = field(default_factory=dict)
    base_model: str | None = None
    """For a merged model, the Hub id of what it was made from."""
    base: BaseRecord | None = None
    """For an adapter, what tells the model that it was trained on from any other."""
    sentence_modules: SentenceModules | None = None
    """How an embedding model makes its vectors. It is stored in sentence-transformers' files, and not in macft.json."""

    @property
    def image_size(self) -> int | None:
        """The longest side to which the run limited its images, if it had any and did."""
        size = self.recipe.get("data.image_size")
        return size if self.has_images and isinstance(size, int) else None


def metadata_record(metadata: AdapterMetadata) -> JsonObject:
    """Returns the contents of macft.json."""
    record = asdict(replace(metadata, sentence_modules=None))
    return {"format": FORMAT, **{key: record[key] for key in _stored_keys()}}


def _stored_keys() -> list[str]:
    return [item.name for item in fields(AdapterMetadata) if item.name != "sentence_modules"]


def check_format(record: JsonObject, folder: Path) -> None:
    """Refuses a macft.json or a run.json of a version that this macft does not know."""
    if record.get("format") != FORMAT:
        raise MacftError(f"{folder} is in format {record.get('format')}, and this macft reads {FORMAT}. Upgrade macft.")


def read_metadata(folder: Path) -> AdapterMetadata | None:
    """Reads a folder's macft.json, if it has one. Keys that this macft does not know are ignored."""
    if not (folder / METADATA).is_file():
        return None
    record = read_json(folder / METADATA)
    check_format(record, folder)
    values = {key: record[key] for key in _stored_keys() if key in record}
    values["output"] = _stored_output(record, folder)
    return AdapterMetadata(**values)


def _stored_output(record: JsonObject, folder: Path) -> ModelOutput:
    """Reads `output`. A file without it is a language model's, or a text classifier's if it has labels."""
    default = ModelOutput.SEQUENCE_LOGITS if record.get("labels") else ModelOutput.LOG_PROBS
    try:
        return ModelOutput(record.get("output", default))
    except ValueError:
        raise MacftError(f"{folder} has a kind of head that this macft does not know. Upgrade macft.") from None


def inferred_model_metadata(model: BaseModel) -> AdapterMetadata:
    """Returns the metadata of a model that has no macft.json."""
    labels = model.spec.stored_labels
    if not labels:
        return headless_metadata(model)
    if model.spec.stored_head_output is ModelOutput.TOKEN_LOGITS:
        return _tagger_metadata(model.spec, labels)
    return classifier_metadata(model, labels)


def inferred_adapter_metadata(
    model: BaseModel, adapter: Adapter, adapter_config: JsonObject, folder: Path
) -> AdapterMetadata:
    """Returns the metadata of an adapter that has no macft.json. It is a classifier's if the adapter has a head."""
    spec = model.spec
    output = _head_output(spec, adapter_config)
    output_weight = adapter.tensors.get(f"{head_layers(spec, output).output}.weight")
    if output_weight is None:
        if adapter_config.get("task_type") in ("SEQ_CLS", "TOKEN_CLS"):
            raise MacftError("This classifier's adapter was saved without its head, so it could only guess.")
        if adapter_config.get("task_type") == "CAUSAL_LM":
            return AdapterMetadata()
        return headless_metadata(model)

    label_count = len(output_weight)
    labels = spec.stored_labels if spec.stored_head_output is output else None
    if not labels or len(labels) != label_count:
        labels = [f"LABEL_{index}" for index in range(label_count)]
        if label_count > 1 and spec.full_config.problem_type != "regression":
            notice(
                "This adapter does not carry its label names, so they are numbered, and one label is taken to apply."
            )
    if output is ModelOutput.TOKEN_LOGITS:
        return _tagger_metadata(spec, labels)
    return classifier_metadata(model, labels, folder)


def _head_output(spec: ModelSpec, adapter_config: JsonObject) -> ModelOutput:
    """Returns what an adapter's head gives, if it has one. With no `task_type`, it replaces the head of its base."""
    for output in (ModelOutput.SEQUENCE_LOGITS, ModelOutput.TOKEN_LOGITS):
        if adapter_config.get("task_type") == output.names.peft_task_type:
            return output
    return spec.stored_head_output or ModelOutput.SEQUENCE_LOGITS


def _tagger_metadata(spec: ModelSpec, labels: list[str]) -> AdapterMetadata:
    return AdapterMetadata("tag", output=ModelOutput.TOKEN_LOGITS, labels=labels, pad_token_id=spec.config.pad_token_id)


def headless_metadata(model: BaseModel) -> AdapterMetadata:
    """Takes a model for an embedding model if sentence-transformers saved it or its adapter."""
    if model.sentence_modules is None:
        return AdapterMetadata()
    return AdapterMetadata(task="embed", output=ModelOutput.POOLED_STATE)


def classifier_metadata(model: BaseModel, labels: list[str], adapter_folder: Path | None = None) -> AdapterMetadata:
    """Returns the metadata of a head on the pooled state that another tool trained, from the base's config."""
    spec = model.spec
    problem_type = spec.full_config.problem_type
    metadata = _pooled_head_metadata(spec, labels)
    if problem_type == "regression":
        return replace(metadata, task="regress")
    if problem_type == "multi_label_classification":
        return replace(metadata, task="multilabel")
    if len(labels) > 1:
        return metadata

    folders = [folder for folder in (adapter_folder, model.files.folder) if folder]
    activation = cross_encoder_activation(spec.config_json, folders)
    if activation:
        return replace(metadata, task="rerank", applies_sigmoid=is_sigmoid(activation), has_pairs=True)
    if adapter_folder:  # transformers trains one output as regression, and an adapter has no config to say so.
        return replace(metadata, task="regress")
    # transformers' pipeline gives either of these the output's sigmoid.
    return replace(metadata, task="rerank" if labels == UNNAMED_OUTPUT else "multilabel")


def _pooled_head_metadata(spec: ModelSpec, labels: list[str]) -> AdapterMetadata:
    return AdapterMetadata(
        task="classify",
        output=ModelOutput.SEQUENCE_LOGITS,
        labels=labels,
        pooling=spec.pooling,
        pad_token_id=spec.config.pad_token_id,
    )
