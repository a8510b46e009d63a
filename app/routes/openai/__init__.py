"""OpenAI's routes, with vLLM's and TGI's common extensions."""
