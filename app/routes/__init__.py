"""HTTP: each protocol's routes and wire models, over one `AsyncLLM`."""
