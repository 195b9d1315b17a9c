"""Starts a run: locks its folder, reads the data, plans the memory, loads the model, and resumes from a checkpoint.

Every rank runs this code. Only rank 0 has the run folder, and it broadcasts whatever the others need from there.
"""

import datetime
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from macft.adapters.adapter import Adapter
from macft.adapters.classifier_head import head_layers
from macft.adapters.fingerprint import source_fingerprint
from macft.adapters.metadata import AdapterMetadata
from macft.adapters.run_results import CALIBRATION, HELD_OUT_ROWS, START, VALID
from macft.adapters.source import Source
from macft.backends.choice import choose_device, join_process_group
from macft.backends.load_spec import LoadSpec
from macft.backends.process_group import ProcessGroup, broadcast, broadcast_tensors
from macft.backends.registry import backend_of
from macft.data.examples import Examples
from macft.data.reading.rows import RowError
from macft.errors import MacftError
from macft.files import require_space
from macft.inference.evaluation.scoring import questions_to_score
from macft.inference.session import InferenceSession
from macft.json_types import JsonObject
from macft.models.identity import BaseRecord, base_change, base_record
from macft.models.weights.tensor_files import write_tensors
from macft.notices import messages_only_on_success, notice, say
from macft.planning.evaluation import max_eval_tokens
from macft.planning.fallback import leaner
from macft.planning.kv_cache import free_bytes_between_steps
from macft.planning.planner import Plan
from macft.recipe import DESTINATION_KEYS, Recipe
from macft.recipe_files import plain_settings, without_scorers_folders
from macft.runs import checkpoints, migrations
from macft.runs.folder import RunFolder, lock_run_folder
from macft.runs.migrations import SetupRules
from macft.runs.resume_check import check_same_run
from macft.runs.trainer_state import TrainerState
from macft.runtime.engine import Engine
from macft.runtime.frozen_layer_cache import FrozenLayerCache
from macft.runtime.image_features import open_image_encoder
from macft.tasks.datasets.calibration_sample import training_sample
from macft.tasks.datasets.stored_rows import save_rows
from macft.tasks.scoring.generation_prompts import Question
from macft.tasks.scoring.scorers import Scorer, open_scorer
from macft.training import preflight
from macft.training.distillation import taught
from macft.training.interrupts import Interrupts
from macft.training.reference_scores import with_reference_scores
from macft.training.replay import with_replay_answers
from macft.training.setup import Setup, set_up
from macft.training.setup_cache import SetupCache
from macft.training.training_run import TrainingRun

# An adapter may be shared, so its metadata leaves out the settings that name local paths or describe the machine.
_PRIVATE_KEYS = (
    "model",
    "teacher",
    *DESTINATION_KEYS,
    "lora.init",
    "data.train",
    "data.valid",
    "machine.",
)


@dataclass(frozen=True)
class FinishedRun:
    """Stands for a run that the output folder already holds in full."""

    result: JsonObject


@dataclass(frozen=True)
class _Inputs:
    """A run's data and settings, which have been checked against any run that its folder holds."""

    folder: RunFolder | None
    started_on: datetime.date
    setup: Setup
    fingerprints: dict[str, str]


@contextmanager
def start_run(
    recipe: Recipe, *, overwrite: bool, extend: bool = False, cache: SetupCache | None = None
) -> Iterator[TrainingRun | FinishedRun]:
    """Yields a run that is ready to train. Afterwards, it unloads the model and unlocks the folder.

    Whatever can be refused without the base weights is refused before they are downloaded.
    """
    assert recipe.output
    device = choose_device(recipe.machine)
    process_group = join_process_group(device)
    if process_group.size > 1 and recipe.machine.memory == "auto":
        device = replace(device, budget=backend_of(device).budget_among_ranks(device, process_group))
    with ExitStack() as stack:
        input_paths = preflight.input_paths(recipe)
        folder = None
        if process_group.rank == 0:
            lock = lock_run_folder(
                Path(recipe.output),
                overwrite=overwrite,
                extend=extend,
                inputs=input_paths,
                is_full_tuning=recipe.method == "full",
            )
            folder = stack.enter_context(lock)

        # Read the data, and see whether the folder holds this run already.
        inputs = _set_up_and_check(recipe, folder, process_group, extend, cache)
        folder = inputs.folder
        setup = inputs.setup
        stored_result = broadcast(process_group, folder.result if folder else None)
        if stored_result is not None:
            _check_base_model(inputs, process_group)
            yield FinishedRun(stored_result)
            return

        # Plan the memory and the disk.
        device = preflight.autotuned_device(setup, device, folder, process_group)
        plan = preflight.checked_plan(recipe, setup, device, process_group)
        scorers = _open_scorers(setup, plan)
        valid_questions = _validation_questions(setup, scorers)
        preflight.announce_plan(setup, plan, process_group)
        output = folder.path if folder else None
        teacher_needs = preflight.check_teacher(setup, device, folder, process_group)
        require_space([*preflight.disk_needs(setup.model, plan, output), *teacher_needs])

        # Download and load the model.
        weights = setup.model.weights(setup.bits)
        if cache:
            weights.keep_quantized()
        fingerprints, base = _check_base_model(inputs, process_group)
        _warn_if_lora_init_had_another_base(setup)
        if setup.teacher:
            # It comes and goes before the student is loaded. Its answers change the examples, and so the plan.
            _begin(inputs, plan, fingerprints, base)
            earlier_runs = cache.earlier_runs if cache else []
            setup = stack.enter_context(taught(setup, fingerprints["teacher"], folder, earlier_runs, process_group))
            plan = preflight.checked_plan(recipe, setup, plan.device, process_group)
            valid_questions = valid_questions or _validation_questions(setup, scorers)
        adapter = setup.complete_initial_adapter(weights)
        if recipe.train.replay:
            _begin(inputs, plan, fingerprints, base)
            setup = with_replay_answers(setup, adapter, plan.device, folder, process_group)
            plan = preflight.checked_plan(recipe, setup, plan.device, process_group)
        load_spec = LoadSpec(
            weights, adapter, plan.device, plan.workload.has_lm_head, recipe.lora.dropout, plan.placement
        )
        interrupts = Interrupts()
        engine = _load_engine(load_spec, setup, plan, process_group, interrupts)
        stack.callback(engine.close)
        _begin(inputs, plan, fingerprints, base)

        # Do all that needs the initial weights, and only then load the last checkpoint.
        adapter = _initialize_classifier_head(setup, adapter, engine)
        train_examples, valid_examples = with_reference_scores(setup, engine, folder)
        if folder:
            _save_evaluation_files(folder, setup, adapter, valid_examples)
            _save_calibration_sample(folder, setup, train_examples, valid_examples)
        source = _as_source(setup, adapter, base)
        state = _resume_from_checkpoint(engine, folder, adapter)
        yield TrainingRun(
            setup=setup,
            plan=plan,
            engine=engine,
            interrupts=interrupts,
            folder=folder,
            source=source,
            state=state,
            train_examples=train_examples,
            valid_examples=valid_examples,
            scorers=scorers,
            valid_questions=valid_questions,
        )


# Reading and checking the inputs.


def _set_up_and_check(
    recipe: Recipe, folder: RunFolder | None, process_group: ProcessGroup, extend: bool, cache: SetupCache | None
) -> _Inputs:
    """Sets the run up, and raises if the folder holds a run with other data or settings.

    A stored run is set up with the date and the `SetupRules` that it began with, so that its tokens are the same.
    """
    inputs = None
    if folder:
        inputs = _inputs_of_unfinished_overwrite(recipe, folder, cache)
    if inputs:
        folder = inputs.folder

    started_on, rules = _broadcast_date_and_rules(folder, process_group)
    if inputs is None:
        try:
            setup = set_up(recipe, started_on, rules, cache)
        except RowError as error:
            advice = migrations.older_tokenization_advice(folder.record, folder.path) if folder else None
            if advice:
                raise MacftError(f"{error} {advice}") from None
            raise
        inputs = _Inputs(folder, started_on, setup, preflight.data_fingerprints(setup))

    if folder:
        if extend:
            folder.extend_to(inputs.setup.steps)
        check_same_run(folder, inputs.setup.recipe, inputs.fingerprints)
    return inputs


def _inputs_of_unfinished_overwrite(recipe: Recipe, folder: RunFolder, cache: SetupCache | None) -> _Inputs | None:
    """If an interrupted --overwrite left a run in the folder, and the recipe is that run's, returns its inputs."""
    unfinished = folder.unfinished_replacement()
    if unfinished is None:
        return None
    try:
        # If the recipe is another run's, it is set up again, and the user should hear of its data only once.
        with messages_only_on_success():
            setup = set_up(recipe, unfinished.started_on, migrations.setup_rules(unfinished.record), cache)
            fingerprints = preflight.data_fingerprints(setup)
            check_same_run(unfinished, setup.recipe, fingerprints)
    except MacftError:
        return None
    return _Inputs(unfinished, unfinished.started_on, setup, fingerprints)


def _broadcast_date_and_rules(
    folder: RunFolder | None, process_group: ProcessGroup
) -> tuple[datetime.date, SetupRules]:
    """Gives every rank the day on which the run began, and the rules by which it was set up."""
    message: JsonObject = {}
    if folder:
        message = {"day": folder.started_on.isoformat(), "rules": asdict(migrations.setup_rules(folder.record))}
    message = broadcast(process_group, message)
    return datetime.date.fromisoformat(message["day"]), SetupRules(**message["rules"])


def _check_base_model(inputs: _Inputs, process_group: ProcessGroup) -> tuple[dict[str, str], BaseRecord]:
    """Raises unless the stored run and all the ranks have this base model and teacher, downloaded if need be.

    Returns the fingerprints with theirs among them, and the record that identifies the model.
    """
    weights = inputs.setup.model.as_published.weights()
    fingerprints = inputs.fingerprints | {"model": weights.fingerprint}
    if inputs.setup.teacher:
        fingerprints["teacher"] = source_fingerprint(inputs.setup.teacher)
    base = base_record(weights)
    if inputs.folder:
        check_same_run(inputs.folder, inputs.setup.recipe, fingerprints, weights)
    first_fingerprints, first_base = broadcast(process_group, [fingerprints, base])
    if first_fingerprints != fingerprints or base_change(first_base, weights):
        raise MacftError(f"Rank {process_group.rank} has another model or other data than the first rank.")
    return fingerprints, base


def _warn_if_lora_init_had_another_base(setup: Setup) -> None:
    if setup.lora_init is None or not setup.lora_init.metadata.base:
        return
    change = base_change(setup.lora_init.metadata.base, setup.model.as_published.weights())
    if change:
        notice(f"The model is not the one that lora.init was trained on: {change}.")


def _open_scorers(setup: Setup, plan: Plan) -> dict[str, Scorer]:
    """Returns the scorers of `train.score` and `reward`, by the metric that each gives."""
    recipe = setup.recipe
    scorers = {}
    if recipe.train.score != "none":
        scorers["score"] = open_scorer(recipe.train.score)
    if recipe.reward:
        scorers["reward"] = open_scorer(recipe.reward)
    if scorers and plan.workload.is_pipeline_parallel:
        raise MacftError("train.score needs the whole model on each rank. Score the run afterwards, with macft eval.")
    return scorers


def _validation_questions(setup: Setup, scorers: dict[str, Scorer]) -> dict[str, list[Question]]:
    """Returns, for each scorer, the validation prompts that it can score. It raises if there are none."""
    valid = setup.dataset.valid
    if not valid:
        return {}
    # The rows are read now even if no scorer needs them, since the files may change while the model is downloaded.
    rows = setup.source_rows
    if valid.has_unanswered:  # The teacher has yet to write the answers that a scorer expects.
        return {}
    # This session only decodes text, and never loads the model.
    session = InferenceSession(_as_source(setup, setup.initial_adapter, None), setup.recipe.machine, {})
    return {name: questions_to_score(session, valid, rows, scorer) for name, scorer in scorers.items()}


# Loading the model.


def _load_engine(
    load_spec: LoadSpec, setup: Setup, plan: Plan, process_group: ProcessGroup, interrupts: Interrupts
) -> Engine:
    def check_interrupt() -> None:
        # One process can stop between micro-batches. Several must agree, which they do once in each step.
        if process_group.size == 1:
            interrupts.raise_if_requested()

    image_encoder = open_image_encoder(load_spec)
    if image_encoder:
        images = setup.images
        if setup.dataset.task.samples_completions:  # Its trial step has the longest prompts, reached or not.
            images = list(dict.fromkeys([*images, *plan.workload.examples.used_images()]))
        image_encoder.prepare_alone(images, process_group)

    # Rank 0 quantizes the weights first, so that the others can read them from its cache. A broadcast is the barrier.
    first_rank_goes_first = bool(load_spec.weights.bits) and not plan.workload.is_pipeline_parallel
    if first_rank_goes_first and process_group.rank > 0:
        broadcast(process_group, None)
    engine = Engine(
        load_spec,
        plan.runtime,
        lambda runtime: leaner(runtime, plan),
        process_group,
        free_bytes=free_bytes_between_steps(plan),
        max_eval_tokens=max_eval_tokens(plan),
        kept_state=checkpoints.STATE_PARTS,
        frozen_layer_cache=FrozenLayerCache(setup.dataset.train, setup.order),
        check_interrupt=check_interrupt,
        image_encoder=image_encoder,
    )
    if first_rank_goes_first and process_group.rank == 0:
        broadcast(process_group, None)
    return engine


def _initialize_classifier_head(setup: Setup, adapter: Adapter, engine: Engine) -> Adapter:
    """Lets the task choose a new head's initial values, and loads them. A head that was trained before is kept."""
    head = adapter.head
    if not head:
        return adapter
    output_layer = head_layers(engine.spec, adapter.output).output
    weight_name = f"{output_layer}.weight"
    # A head that was trained before has replaced the random tensor that `set_up` made.
    is_new_head = head[weight_name] is setup.initial_adapter.head[weight_name]
    if not is_new_head:
        return adapter

    # Only the images that training reaches have been encoded.
    examples = setup.reached_examples if setup.images else setup.dataset.train
    task = setup.dataset.task
    initial_head = task.initial_head(head, output_layer, examples, partial(_hidden_states, examples, engine))
    if initial_head is head:
        return adapter
    initial_head = broadcast_tensors(engine.process_group, initial_head)
    engine.load_state_dict("weights", adapter.tensors | initial_head)
    return adapter.with_head(initial_head, adapter.output)


def _hidden_states(examples: Examples, engine: Engine, count: int) -> np.ndarray:
    """Returns the hidden state at the one loss position of up to `count` examples: (examples, hidden_size)."""
    indices = np.unique(np.linspace(0, len(examples) - 1, count).astype(int))
    local_indices = engine.local_indices(examples, indices.tolist())

    def local_states() -> np.ndarray:
        # Each example has zeros on all ranks but one. In a pipeline, only the last stage has hidden states.
        states = np.zeros((len(indices), engine.spec.hidden_size), np.float32)
        for batch_indices, hidden in engine.hidden_states(examples, local_indices):
            states[np.searchsorted(indices, batch_indices)] = hidden
        return states

    return engine.retry_on_overflow(lambda: engine.process_group.all_reduce(engine.retry_on_oom(local_states)))


def _resume_from_checkpoint(engine: Engine, folder: RunFolder | None, adapter: Adapter) -> TrainerState:
    """Loads the last checkpoint on every rank, and returns its state. Without one, the state is a new run's."""
    checkpoint = None
    state_json: JsonObject = {}
    if folder:
        checkpoint = checkpoints.last_checkpoint(folder.path, adapter.tensors)
    if folder and checkpoint:
        saved_state = checkpoint.trainer_state
        if saved_state.step in folder.steps_before_extensions:
            # An extension starts with new patience, and its divergence is judged from what the run had learned.
            saved_state.evaluations_since_best = 0
            saved_state.first_loss = None
        state_json = saved_state.to_json()
    state_json = broadcast(engine.process_group, state_json)
    state = TrainerState.from_json(state_json)

    if state_json:
        say(f"Resuming after step {state.step}.")
        if state.has_left_float16:
            engine.upcast()
        # The weights and Adam's two moments are held one at a time: for a 70B model, each is 0.8 GiB.
        for part in checkpoints.STATE_PARTS:
            # Only rank 0 has the checkpoint. The others pass tensors of the same shapes, to receive the broadcast.
            tensors = checkpoint.take(part) if checkpoint else adapter.tensors
            tensors = broadcast_tensors(engine.process_group, tensors)
            engine.load_state_dict(part, tensors)
            del tensors
    if folder:
        folder.truncate_log(state.step, state.evaluated_step)
    return state


# What is stored with the run.


def _begin(inputs: _Inputs, plan: Plan, fingerprints: dict[str, str], base: BaseRecord) -> None:
    """Writes the run's record, on the rank that has the folder."""
    if inputs.folder:
        recipe = _with_planned_machine_settings(inputs.setup.recipe, plan)
        inputs.folder.begin(recipe, fingerprints, base, inputs.started_on, plan.device, inputs.setup.dataset.overlap)


def _save_evaluation_files(folder: RunFolder, setup: Setup, adapter: Adapter, valid: Examples | None) -> None:
    """Stores the validation data and the initial weights, so that `eval` and `compare` work wherever the run is."""
    if valid is not None and not (folder.path / VALID).exists():
        with folder.staged(VALID) as draft:
            valid.save(draft)
    if valid is not None and not (folder.path / HELD_OUT_ROWS).exists():
        rows = {number: setup.source_rows[number] for number in valid.rows.tolist()}
        with folder.staged(HELD_OUT_ROWS) as draft:
            save_rows(draft, rows)
    if not (folder.path / START).exists():
        # New LoRA matrices change nothing, and so need not be stored.
        initial_weights = adapter.tensors if setup.lora_init else adapter.without_block_changes().tensors
        if initial_weights:
            with folder.staged(START) as draft:
                write_tensors(draft, initial_weights)


def _save_calibration_sample(folder: RunFolder, setup: Setup, train: Examples, valid: Examples | None) -> None:
    """Stores a sample of the training examples for quantized exports, which only language models have."""
    if setup.dataset.task.output.has_lm_head and not (folder.path / CALIBRATION).exists():
        with folder.staged(CALIBRATION) as draft:
            training_sample(setup.dataset.task.with_loss(train), valid, setup.recipe.seed).save(draft)


def _as_source(setup: Setup, adapter: Adapter, base: BaseRecord | None) -> Source:
    """Joins the model and the adapter with the metadata and the chat template that are saved beside them."""
    dataset = setup.dataset
    template = dataset.reader.template
    metadata = AdapterMetadata(
        task=dataset.task.name,
        output=dataset.task.output,
        quantize=setup.bits,
        max_length=dataset.reader.max_length,
        chat=template is not None,
        has_pairs=dataset.has_pairs,
        has_images=bool(dataset.train.images),
        recipe=_shareable_settings(setup.recipe),
        base=base,
    )
    metadata = dataset.task.with_stored_settings(metadata)
    if not metadata.output.has_lm_head:
        metadata = replace(metadata, pad_token_id=setup.model.tokenizer.pad)
    if metadata.output.is_pooled and not metadata.pooling:
        metadata = replace(metadata, pooling=setup.model.spec.pooling)
    template_text = template.text if template else None
    return Source(setup.model, adapter, metadata, template_text)


def _shareable_settings(recipe: Recipe) -> JsonObject:
    """Returns the recipe's settings without any local path."""
    settings = {}
    for key, value in plain_settings(recipe).items():
        if not key.startswith(_PRIVATE_KEYS):
            settings[key] = value
    template_name = Path(settings["data.chat_template"]).name
    return without_scorers_folders(settings) | {"data.chat_template": template_name}


def _with_planned_machine_settings(recipe: Recipe, plan: Plan) -> Recipe:
    settings: dict[str, object] = {
        "backend": plan.device.backend,
        "device": plan.device.name,
        "dtype": plan.device.dtype,
    }
    if plan.workload.is_pipeline_parallel:
        # Each stage has runtime settings of its own, so none are stored.
        settings["split"] = "layers"
    else:
        settings.update(plan.runtime.settings)
    return recipe.with_changes({f"machine.{key}": value for key, value in settings.items()})
