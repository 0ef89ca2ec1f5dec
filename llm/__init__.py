"""Whatever asks a model for text: the client, budgets, policies, judges and their verdicts."""
