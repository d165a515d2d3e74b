"""What a check returns if it finds something."""

from typing import NamedTuple


class Sign(NamedTuple):
    title: str
    evidence: str
    advice: str
    level: str = "warning"
    """Or `note`, for what is too rare to harm the run."""
