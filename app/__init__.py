"""tokenmill: a self-hosted text-generation service."""

from importlib import import_module

__version__ = "0.1.0"

if __name__ == "app":  # imported from a checkout, by its folder's name
    import_module("app.alias")
