"""Texts that run in parts: `splitter` cuts one, `runner` runs its parts, `joiner` joins them."""
