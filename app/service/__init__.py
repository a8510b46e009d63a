"""Between `LLM` and the engine: the lifecycle, parameters, inputs and outputs."""
