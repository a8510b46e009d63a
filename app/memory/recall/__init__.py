"""Recall: which of a memory's episodes bear on a text, by their words and by their meaning."""
