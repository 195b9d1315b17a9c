"""Plans a whole recipe without training it: its steps, and any answers that are generated before them."""

from typing import NamedTuple

from macft.backends.devices import Device
from macft.backends.process_group import SingleProcess
from macft.inference.teacher.model import open_teacher
from macft.inference.teacher.plan import AnswerSettings, Split, TeacherPlan, plan_teacher
from macft.models.base import BaseModel, open_model
from macft.models.tokenization.loading import has_tokenizer
from macft.planning.estimated_examples import estimated_examples
from macft.planning.planner import Plan
from macft.recipe import Recipe
from macft.tasks.registry import check_recipe
from macft.training.auto_settings import quantization_bits
from macft.training.initial_adapter import initial_adapter
from macft.training.run_plan import PlanInputs, plan_training
from macft.training.schedule import total_steps
from macft.training.setup import set_up


class RecipePlan(NamedTuple):
    """The plan of a run's training, and that of its teacher or of its replay's answers, if it has either."""

    training: Plan
    model: BaseModel
    teacher: TeacherPlan | None
    replay: TeacherPlan | None = None


def plan_recipe(recipe: Recipe, device: Device) -> RecipePlan:
    """Plans a run for `macft plan`. For a model with no tokenizer, the examples' lengths are estimated."""
    check_recipe(recipe)
    model = open_model(recipe.model)
    if has_tokenizer(model.tokenizer_folder):
        setup = set_up(recipe)
        replay_plan = None
        if len(setup.replay_split.indices):
            replay_plan = setup.plan_replay(setup.initial_adapter, setup.replay_split, device)
        training_plan = setup.plan(device)
        teacher_plan = setup.plan_teacher(device) if setup.teacher else None
        return RecipePlan(training_plan, model, teacher_plan, replay_plan)
    adapter = initial_adapter(recipe, model, None)
    examples, shift = estimated_examples(recipe, model)
    bits = quantization_bits(recipe, model)
    inputs = PlanInputs(recipe, model.spec, bits, adapter, examples, shift)
    teacher_plan = None
    if recipe.teacher:
        reached = Split.reached(examples, inputs.order, total_steps(recipe.train, inputs.order.steps_per_epoch))
        answering = AnswerSettings(recipe.train.max_new_tokens, model.spec.max_position_embeddings)
        teacher = open_teacher(recipe.teacher, model)
        teacher_plan = plan_teacher(teacher, [reached], answering, device, recipe.machine)
    return RecipePlan(plan_training(inputs, device, SingleProcess()), model, teacher_plan)
