"""Text itself: its tokens, the output pipeline, and its paragraphs, sentences and segments."""
