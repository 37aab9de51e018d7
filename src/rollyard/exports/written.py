"""What a writer reports."""

from dataclasses import dataclass, field

from rollyard.schemas.base import JsonObject


@dataclass(frozen=True)
class Written:
    records: int
    figures: JsonObject = field(default_factory=dict)
    """The format's own counts, such as what it left out."""
    remarks: list[str] = field(default_factory=list)
    """The same, in sentences."""
