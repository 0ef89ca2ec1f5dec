"""The public home of the errors that a job raises. They are defined in `core`, which every package may import."""

from ..core.errors import BudgetError, RunError, UserError

__all__ = ["BudgetError", "RunError", "UserError"]
