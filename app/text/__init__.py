"""Between text and tokens: the tokenizer, the output pipeline, stop strings and sentences."""
