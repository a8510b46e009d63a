"""The import name of a checkout: it loads `app/` as `tokenmill`.

A wheel has no need of this file, since it installs that folder under the right name.
"""

import runpy
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

_spec = spec_from_file_location("tokenmill", Path(__file__).with_name("app") / "__init__.py")
assert _spec
assert _spec.loader
sys.modules["tokenmill"] = _package = module_from_spec(_spec)
_spec.loader.exec_module(_package)

if __name__ == "__main__":
    runpy.run_module("tokenmill", run_name="__main__")
