"""Checkpoints, and the config-driven networks that are built from them."""
