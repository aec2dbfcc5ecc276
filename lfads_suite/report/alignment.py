"""NoMAD's verdict."""

from collections.abc import Mapping
from typing import Any

from lfads_suite.models.nomad.verdict import CHECKS, format_verdict
from lfads_suite.report.page import Section


def make_verdict_section(verdict: Mapping[str, Any]) -> Section:
    rows = [
        {
            "check": check.title,
            "value": verdict[name],
            "needed": check.needed,
            "result": "failed" if name in verdict["failed"] else "passed",
        }
        for name, check in CHECKS.items()
    ]
    return Section(
        "Alignment verdict", f"{format_verdict(verdict)}\n\nNone of the checks uses behaviour.", table=rows
    )
