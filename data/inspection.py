"""The public home of the `inspect` job's config. The job itself is in `eval`, since it needs a model's tokenizer."""

from ..eval.inspection import InspectConfig

__all__ = ["InspectConfig"]
