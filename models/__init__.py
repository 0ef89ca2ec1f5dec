"""Loading and saving, chat templating, the shared-prompt pass and sampling."""
