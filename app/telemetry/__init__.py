"""Per-token timing, and the places that it is exported to."""
