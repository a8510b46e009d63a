"""One module for each protocol, with its wire models."""
