"""Opening a run: plan it, claim its folder, load the model, and pick up where it stopped."""

import datetime
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from macft.adapters.adapter import Adapter
from macft.adapters.source import START, VALID, VALID_ROWS, AdapterMetadata, Source
from macft.backends.choice import choose_device, join_ranks
from macft.backends.model_runner import LoadSpec
from macft.backends.process_group import ProcessGroup, broadcast, broadcast_tensors
from macft.data.examples import Examples
from macft.data.reading.rows import Row, RowError
from macft.errors import MacftError
from macft.files import require_space
from macft.inference.runner import Runner
from macft.inference.scoring import questions_to_score
from macft.models.identity import BaseRecord, base_change, base_record
from macft.models.weights.tensor_files import read_tensors, write_tensors
from macft.notices import notice, quiet, say
from macft.ownership.records import EXTENDED
from macft.planning.cache_room import spare_bytes
from macft.planning.planner import Plan, leaner
from macft.recipe import Recipe
from macft.recipe_files import plain_settings, without_scorers_folders
from macft.runs import checkpoints
from macft.runs.folder import REFERENCE, RunFolder, claim
from macft.runs.progress import Progress
from macft.runtime.engine import Engine
from macft.tasks.classifier import Classifier
from macft.tasks.questions import Question, save_rows
from macft.tasks.scorers import Scorer, open_scorer
from macft.training import preflight
from macft.training.setup import Begun, Reuse, Setup, set_up

_EXAMPLES_AVERAGED = 32
_PRIVATE_KEYS = ("model", "output", "push", "tensorboard", "lora.init", "data.train", "data.valid", "machine.")


@dataclass(frozen=True)
class Session:
    setup: Setup
    plan: Plan
    engine: Engine
    folder: RunFolder | None
    """The first rank's alone."""
    source: Source
    """The adapter as it started, with what is saved beside it."""
    progress: Progress
    train: Examples
    valid: Examples | None
    rows: dict[int, Row]
    """By number: those held out, and all that a reward may read."""
    scorers: dict[str, Scorer]
    """By the measure that each gives: `score` or `reward`."""
    questions: dict[str, list[Question]]
    """The held-out rows that each can score."""

    @cached_property
    def runner(self) -> Runner:
        return Runner(self.source, self.setup.recipe.machine, {}, self.engine)

    @property
    def reported(self) -> Examples:
        """Those that the report shows results for."""
        return self.valid or self.train.first(200)


@contextmanager
def open_session(
    recipe: Recipe, overwrite: bool, extend: bool = False, reuse: Reuse | None = None
) -> Iterator[Session | dict[str, Any]]:
    """Yields the result instead if the run has already finished."""
    assert recipe.output
    device, output = choose_device(recipe.machine), Path(recipe.output)
    group = join_ranks(device)
    with ExitStack() as stack:
        inputs = preflight.input_paths(recipe)
        folder = (
            stack.enter_context(claim(output, overwrite, inputs, extend, recipe.method == "full"))
            if group.rank == 0
            else None
        )
        if folder and (unfinished := folder.unfinished_replacement()) and _continues(recipe, unfinished):
            folder = unfinished
        day, is_legacy = broadcast(group, folder and [folder.started_on.isoformat(), folder.is_legacy])
        today = datetime.date.fromisoformat(day)
        setup = _set_up(recipe, Begun(today, is_legacy), folder, reuse)
        if folder and extend:
            folder.extend_to(setup.steps)
        fingerprints = preflight.data_fingerprints(setup)
        if folder:
            folder.check_same(setup.recipe, fingerprints)
        if (result := broadcast(group, folder and folder.result)) is None:
            plan = preflight.proven_plan(recipe, setup, preflight.with_choices(setup, device, folder, group), group)
            rows, scorers, questions = _scoring(setup, plan)
            preflight.announce(setup, plan, group)
            require_space(preflight.disk_needs(setup.model, plan, folder.path if folder else None))
        weights = setup.model.weights(setup.bits)
        if reuse:
            weights.keep_quantized()
        published = setup.model.as_published.weights()
        fingerprints["model"], base = published.fingerprint, base_record(published)
        if folder:
            folder.check_same(setup.recipe, fingerprints, published)
        theirs = broadcast(group, [fingerprints, base])
        if theirs[0] != fingerprints or base_change(theirs[1], published):
            raise MacftError(f"Rank {group.rank} has another model or other data than the first rank.")
        if result is not None:
            yield result
            return

        if setup.init and setup.init.metadata.base and (change := base_change(setup.init.metadata.base, published)):
            notice(f"The model is not the one that lora.init was trained on: {change}.")
        start = setup.starting_adapter(weights)
        load_spec = LoadSpec(weights, start, plan.device, plan.work.has_lm_head, recipe.lora.dropout, plan.placement)
        engine = _load(load_spec, plan, group)
        stack.callback(engine.close)
        if folder:
            folder.begin(
                _with_machine(setup.recipe, plan), fingerprints, base, today, plan.device, setup.dataset.overlap
            )
        start = _with_initial_head(setup, start, engine)
        train, valid = _with_references(setup, engine, folder)
        if folder:
            _keep_for_later(folder, setup, start, valid, rows)
        source = _source(setup, start, base)
        yield Session(
            setup, plan, engine, folder, source, _resume(engine, folder, start), train, valid, rows, scorers, questions
        )


def _continues(recipe: Recipe, folder: RunFolder) -> bool:
    try:
        with quiet(True):
            setup = set_up(recipe, Begun(folder.started_on))
        folder.check_same(setup.recipe, preflight.data_fingerprints(setup))
    except MacftError:
        return False
    return True


def _set_up(recipe: Recipe, begun: Begun, folder: RunFolder | None, reuse: Reuse | None) -> Setup:
    try:
        return set_up(recipe, begun, reuse)
    except RowError as error:
        if folder and (way_on := folder.way_on()):
            raise MacftError(f"{error} {way_on}") from None
        raise


def _scoring(setup: Setup, plan: Plan) -> tuple[dict[int, Row], dict[str, Scorer], dict[str, list[Question]]]:
    recipe, dataset = setup.recipe, setup.dataset
    named = {"score": recipe.train.score, "reward": recipe.reward or "none"}
    scorers = {measure: open_scorer(name) for measure, name in named.items() if name != "none"}
    if scorers and plan.work.is_pipeline_parallel:
        raise MacftError("train.score needs the whole model on each rank. Score the run afterwards, with macft eval.")
    splits = [dataset.valid, dataset.train if recipe.reward and scorers["reward"].reads_rows else None]
    numbers = [number for split in splits if split for number in split.rows.tolist()]
    rows, runner = (
        dataset.reading.rows_again(numbers) if numbers else {},
        Runner(_source(setup, setup.start, None), recipe.machine, {}),
    )
    valid = dataset.valid
    return rows, scorers, {name: questions_to_score(runner, valid, rows, own) for name, own in scorers.items() if valid}


def _load(load_spec: LoadSpec, plan: Plan, group: ProcessGroup) -> Engine:
    waits_for_cache = bool(load_spec.weights.bits) and not plan.work.is_pipeline_parallel
    if waits_for_cache and group.rank:
        broadcast(group, None)
    engine = Engine(
        load_spec,
        plan.runtime,
        lambda runtime: leaner(runtime, plan),
        group,
        spare_bytes=spare_bytes(plan),
        scoring_tokens=plan.largest_tokens,
        kept_state=("weights", *checkpoints.MOMENTS),
    )
    if waits_for_cache and not group.rank:
        broadcast(group, None)
    return engine


def _with_initial_head(setup: Setup, start: Adapter, engine: Engine) -> Adapter:
    """Lets the task choose a new head's first values. A head that was trained before stays as it is."""
    output = engine.architecture.family.head.output
    head = start.head
    if not head or head[f"{output}.weight"] is not setup.start.head[f"{output}.weight"]:
        return start
    train = setup.dataset.train
    initial = setup.dataset.task.initial_head(head, output, train, lambda: _mean_hidden_state(train, engine))
    if initial is head:
        return start
    initial = broadcast_tensors(engine.group, initial)
    engine.backend.restore("weights", start.tensors | initial)
    return start.with_head(initial)


def _mean_hidden_state(examples: Examples, engine: Engine) -> np.ndarray:
    """[hidden size], at the loss positions of a few examples."""
    indices = np.unique(np.linspace(0, len(examples) - 1, _EXAMPLES_AVERAGED).astype(int)).tolist()

    def mean() -> np.ndarray:
        states = [hidden for _, hidden in engine.outputs(examples, indices, 0, "hidden")]
        if not states:  # Of a model that is split by layers, only the last rank has any.
            return np.zeros(engine.architecture.hidden_size, np.float32)
        return np.concatenate(states).mean(axis=0)

    copies = np.float32(1 if engine.is_pipeline_parallel else engine.group.size)
    return engine.in_range(lambda: engine.group.all_reduce(engine.guarded(mean)) / copies)


def _resume(engine: Engine, folder: RunFolder | None, start: Adapter) -> Progress:
    on_disk = checkpoints.last_checkpoint(folder.path, start.tensors) if folder else None
    if folder and on_disk and on_disk.progress.step in (own["steps"] for own in folder.record.get(EXTENDED, [])):
        on_disk.progress.evaluations_since_best = 0  # Patience starts anew.
        on_disk.progress.first_loss = None  # Divergence is judged from what it had learned.
    saved = broadcast(engine.group, on_disk and asdict(on_disk.progress))
    progress = Progress.from_record(saved or {})
    if saved:
        say(f"Resuming after step {progress.step}.")
        if progress.widened:
            engine.upcast()
        for part in ("weights", *checkpoints.MOMENTS):  # One at a time: for a 70B model, each is 0.8 GiB.
            engine.backend.restore(
                part, broadcast_tensors(engine.group, on_disk.read(part) if on_disk else start.tensors)
            )
    if folder:
        folder.rewind(progress.step, progress.evaluated_step)
    return progress


def _with_references(setup: Setup, engine: Engine, folder: RunFolder | None) -> tuple[Examples, Examples | None]:
    """The starting model scores each example once, so no second model is held in training."""
    dataset, group = setup.dataset, engine.group
    if not dataset.task.has_reference:
        return dataset.train, dataset.valid
    splits = {name: split for name, split in (("train", dataset.train), ("valid", dataset.valid)) if split is not None}
    reached = setup.order.epoch(0)[: setup.steps * setup.recipe.train.batch_size].tolist()
    stored = read_tensors(folder.path / REFERENCE) if folder and (folder.path / REFERENCE).is_file() else {}
    # Only the examples that a run reaches are scored, and the others have 0. An extended run may reach more.
    is_complete = bool(stored) and stored["train"][reached].all()
    shapes = broadcast(group, {name: stored[name].shape for name in splits} if is_complete else None)
    if shapes:
        blank = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        scores = broadcast_tensors(group, {name: (stored or blank)[name] for name in splits})
    else:
        say("Computing the reference model's log-probabilities.")
        scores = {
            name: dataset.task.reference(engine, split, reached if name == "train" else None).astype(np.float32)
            for name, split in splits.items()
        }
        if folder:
            with folder.staged(REFERENCE) as draft:
                write_tensors(draft, scores)
    scored = {name: replace(split, reference=scores[name]) for name, split in splits.items()}
    return scored["train"], scored.get("valid")


def _keep_for_later(
    folder: RunFolder, setup: Setup, start: Adapter, valid: Examples | None, rows: dict[int, Row]
) -> None:
    """What `eval` and `compare` need, wherever the folder is moved to."""
    if valid is not None and not (folder.path / VALID).exists():
        with folder.staged(VALID) as draft:
            valid.save(draft)
    if valid is not None and not (folder.path / VALID_ROWS).exists():
        with folder.staged(VALID_ROWS) as draft:
            save_rows(draft, {number: rows[number] for number in valid.rows.tolist()})
    if not (folder.path / START).exists() and (kept := start.tensors if setup.init else start.without_lora().tensors):
        with folder.staged(START) as draft:
            write_tensors(draft, kept)


def _source(setup: Setup, start: Adapter, base: BaseRecord | None) -> Source:
    recipe, dataset, template = setup.recipe, setup.dataset, setup.dataset.reading.template
    settings = {key: value for key, value in plain_settings(recipe).items() if not key.startswith(_PRIVATE_KEYS)}
    settings = without_scorers_folders(settings) | {"data.chat_template": Path(settings["data.chat_template"]).name}
    metadata = AdapterMetadata(
        dataset.task.name,
        setup.bits,
        max_length=dataset.reading.max_length,
        chat=template is not None,
        recipe=settings,
        base=base,
    )
    if isinstance(dataset.task, Classifier):
        metadata = replace(
            metadata,
            labels=dataset.labels,
            pooling=setup.model.architecture.pooling,
            pad_token_id=setup.model.tokenizer.pad,
            threshold=dataset.task.threshold,
        )
    return Source(setup.model, start, metadata, template.text if template else None)


def _with_machine(recipe: Recipe, plan: Plan) -> Recipe:
    device = {"backend": plan.device.backend, "device": plan.device.name, "dtype": plan.device.dtype}
    # Each part of a split model has settings of its own.
    settings = device | ({"split": "layers"} if plan.work.is_pipeline_parallel else plan.runtime.settings)
    return recipe.with_changes({f"machine.{key}": value for key, value in settings.items()})
