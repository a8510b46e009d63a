"""Structured output and banned strings. These names are the only way in, except for `chat`.

`schemas` rewrites a JSON Schema into what llguidance enforces. `shapes` works out the values that
it allows, and `values` writes those as a grammar with keys in any order. `compiler` turns that into
a mask for each token, and `cache` decides when, and at what cost.
"""

from .banned import BannedStrings, Both
from .cache import Grammars, first_breach
from .compiler import CompiledGrammar, GrammarSource, grammar_source, refusal, schema_in

__all__ = [
    "BannedStrings",
    "Both",
    "CompiledGrammar",
    "GrammarSource",
    "Grammars",
    "first_breach",
    "grammar_source",
    "refusal",
    "schema_in",
]
