"""A chat model's response in its parts: reasoning, the answer, and tool calls.

`probe` learns a model's `formats` from its chat template. For each prompt that gives a `Layout`,
which `grammar` and `arguments` hold the model to, and which `regions`, `calls` and `reading` read
back. Both sides go by the same delimiters, so whatever is read as a call was written under its
tool's schema.
"""
