"""Between text and tokens: chat templates, incremental decoding, stops and grammars."""
