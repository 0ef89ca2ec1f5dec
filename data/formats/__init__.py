"""The row formats: the columns of each, and the prompt and responses that they hold."""
