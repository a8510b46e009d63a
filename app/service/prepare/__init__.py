"""From a call to the engine's requests: its parameters, then its prompts, then their rules."""
