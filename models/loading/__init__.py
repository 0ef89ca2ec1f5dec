"""Finding, loading and sharding models and adapters."""
