"""Running models: loading, scheduling, generation and speculation."""
