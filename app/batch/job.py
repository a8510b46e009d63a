"""What one run of `tokenmill batch` is asked to do."""

import re
from dataclasses import dataclass
from pathlib import Path

# A doubled brace stands for itself. Unlike `str.format`, a field's name can have dots and colons.
PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


@dataclass(frozen=True, slots=True)
class BatchJob:
    """The command's arguments, each named as its flag is."""

    source: Path
    target: Path
    parameters: str = "{}"
    ignore_row_parameters: bool = False
    export: Path | None = None
    resume_anyway: bool = False
    retry_failed: bool = False
    raw: bool = False
    column: str | None = None
    template: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    sheet: str | None = None
    header: int | None = None
    no_header: bool = False
    quoting: str | None = None
    stored_values: bool = False
    earlier: bool = False  # no flag: an earlier release began OUT, and its reading of rows holds

    @property
    def asked_columns(self) -> list[str]:
        """The columns that `--column` or `--template` names."""
        in_template = [name for name in PLACEHOLDER.findall(self.template or "") if name]
        return [self.column] if self.column else in_template
