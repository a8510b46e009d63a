"""HTTP alone: the routes, the middleware and the pages, over one `AsyncLLM`."""
