"""`tokenmill batch`: a dataset through the engine, with no server."""
