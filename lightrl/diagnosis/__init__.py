"""Why a run does not learn, from its metrics and its settings. docs/troubleshooting.md gives the rules."""

from collections.abc import Sequence
from pathlib import Path

from lightrl.aliases import Plain
from lightrl.diagnosis.alarms import Alarms
from lightrl.diagnosis.evidence import Evidence
from lightrl.diagnosis.signs import signs_in
from lightrl.storage import layout
from lightrl.storage.metrics_file import Row, read_metrics


def diagnose(folder: Path) -> list[Plain]:
    return findings_in(read_metrics(folder), layout.read_config(folder), layout.read_summary(folder) or {})


def findings_in(rows: Sequence[Row], config: Plain, summary: Plain) -> list[Plain]:
    """Each has a `sign`, its `evidence` and a `remedy`. Those that a run would raise as it trains come first."""
    settings = config["algorithm"]["settings"]
    alarms = Alarms(settings)
    found = [finding for row in rows for finding in alarms.raised_by(row)]
    is_current = bool(rows) and summary.get("frames") == rows[-1]["frames"]
    evidence = Evidence(rows, settings, config["engine"]["settings"], summary.get("vitals", {}) if is_current else {})
    found += [finding for finding in signs_in(evidence) if finding.sign not in alarms.raised]
    return [finding._asdict() for finding in found]
