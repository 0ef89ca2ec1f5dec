"""Any preference file: the chosen response must score higher, and every pair weighs the same."""

from .base import Rule

RULE = Rule()
