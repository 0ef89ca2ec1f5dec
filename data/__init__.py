"""Typed records, readers, style features and run folders."""
