"""All that an editable install puts on the path. The checkout's root would hide a user's `app/`."""

import runpy
from pathlib import Path

_loader = Path(__file__).parents[1] / "tokenmill.py"
runpy.run_path(str(_loader), run_name="__main__" if __name__ == "__main__" else None)
