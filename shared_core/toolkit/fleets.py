"""For tools: changing a running fleet's rollout and live lists."""

from shared_core.runtime.lists.editor import ListEditor
from shared_core.runtime.operator import Operator
from shared_core.runtime.rollouts.commands import Command, apply_command, describe, reached

__all__ = ["Command", "ListEditor", "Operator", "apply_command", "describe", "reached"]
