"""All tasks, by the name that the setting `task` gives them."""

from typing import get_args

from feduq.tasks.classification import Classification
from feduq.tasks.regression import Regression
from feduq.tasks.survival import Survival

AnyTask = Classification | Regression | Survival

TASKS: dict[str, type[AnyTask]] = {task.name: task for task in get_args(AnyTask)}
