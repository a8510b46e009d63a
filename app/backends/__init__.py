"""The backend classes and their registry."""
