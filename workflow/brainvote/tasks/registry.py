"""The registry of prediction tasks. It holds metadata only and is not part of any code hash."""

from dataclasses import dataclass
from pkgutil import resolve_name

from brainvote.tasks.base import Task

CLASSIFICATION = "classification"


@dataclass(frozen=True)
class TaskEntry:
    """A registered task. `class_path` names its `Task` as `module:Class`."""

    class_path: str

    def load_class(self) -> type[Task]:
        """Import and return the task's class."""
        return resolve_name(self.class_path)


TASKS = {CLASSIFICATION: TaskEntry("brainvote.tasks.classification:Classification")}
