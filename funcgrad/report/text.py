"""A report as text: the verdict, the causes with their remedies, then the tables."""

from __future__ import annotations

from funcgrad.report.fields import Cause, Fields, Verdict
from funcgrad.report.tables import Table, figure, paragraph, table_text

_LEGEND = {
    "gap": "A gap is the distance between the two gradients, over the larger norm.",
    "gap in float64": "Rounding vanishes when both are computed again in float64, and a bug stays.",
    "correct digits": "Correct digits are those that rounding has left in the less accurate one.",
}
_NO_REPLAY = 2.0**-16
"""A relative gap that float32 gradients without a replay may have from rounding alone."""


def report_text(report: Fields) -> str:
    head = [f"{report.verdict.value.upper()}: {report.summary}", gap_sentence(report)]
    blocks = ["\n".join(paragraph(line) for line in head if line)]
    if report.audited:
        blocks.insert(0, paragraph(report.audited, "Audited: "))
    for cause in report.causes:
        lines = cause_lines(report, cause).items()
        blocks.append("\n".join(paragraph(text, f"{label + ':':<7}") for label, text in lines))
    if report.parameters:
        table = parameter_table(report, only_failed=True)
        blocks.append(f"{table_text(table)}\n{paragraph(legend(table))}")
    if report.sums and report.verdict is not Verdict.MISMATCH:  # No sum would cure a bug.
        blocks.append(f"{table_text(sum_table(report))}\n{paragraph(split_sentence(report))}")
    foot = [paragraph(text, f"{label}: ") for label, text in footnotes(report)]
    blocks.append("\n".join([*foot, paragraph(report.evidence, "Evidence: ")]))
    return "\n\n".join(blocks)


def cause_lines(report: Fields, cause: Cause) -> dict[str, str]:
    """A remedy is called a fix only if the gap was measured to close with it."""
    advice = "Fix" if cause.remaining is not None and _is_closed(report) else "Try"
    lines = {"Cause": f"[{cause.code}] {cause.message}", "Where": cause.where, advice: cause.remedy}
    return {label: text for label, text in lines.items() if text}


def _is_closed(report: Fields) -> bool:
    if report.verdict is not Verdict.MISMATCH:
        return True
    failed = [row for row in report.parameters.values() if not row.verdict.ok]
    allowed = min((row.allowed for row in failed if row.allowed is not None), default=_NO_REPLAY)
    return any(c.remaining is not None and c.remaining <= allowed for c in report.causes)


def gap_sentence(report: Fields) -> str:
    if report.gap is None or report.verdict in (Verdict.IDENTICAL, Verdict.NONFINITE):
        return ""
    text = f"The relative gap is {figure(report.gap)}"
    if report.replay_gap is not None:
        text += f", and {figure(report.replay_gap)} in float64"
    differ = any(row.verdict is Verdict.MISMATCH for row in report.parameters.values())
    if report.rounding is not None and differ and report.rounding >= report.gap:
        text += ". Rounding hides the difference in the working precision, but not in float64"
    elif report.rounding is not None:
        text += f". Rounding explains up to {figure(report.rounding)}"
    return text + "."


def footnotes(report: Fields) -> list[tuple[str, str]]:
    """The notes, and what the verdict is worth, as labelled sentences."""
    lines = [("Note", note) for note in report.notes if note not in report.unchecked]
    if report.sensitivity is not None and report.verdict.ok:
        seen = f"an error of {report.sensitivity:.1e} in any one gradient would have been caught."
        lines.append(("Sensitivity", seen))
    return lines + [("Not checked", sentence) for sentence in report.unchecked]


def split_sentence(report: Fields) -> str:
    return (
        f"Adding the parts contributed {figure(report.gap_from_adding)}. A gap of "
        f"{figure(report.gap_from_backward)} arose inside the backward passes, and no summation "
        "method can cure that."
    )


def parameter_table(report: Fields, only_failed: bool = False) -> Table:
    """Without the columns that were not measured."""
    listed = report.worst_first()
    if only_failed:
        listed = [(name, row) for name, row in listed if not row.verdict.ok] or listed
    rows = [row for _, row in listed]
    columns = {
        "parameter": [name for name, _ in listed],
        "gradient norm": [figure(row.norm) for row in rows],
        "gap": [figure(row.gap) for row in rows],
        "gap in float64": [figure(row.replay_gap) for row in rows],
        "correct digits": ["-" if row.digits is None else f"{row.digits:.1f}" for row in rows],
        "verdict": [row.verdict.value for row in rows],
    }
    shown = {h: cells for h, cells in columns.items() if h not in _LEGEND or set(cells) != {"-"}}
    return Table(list(shown), list(zip(*shown.values(), strict=True)), wraps=True)


def legend(table: Table) -> str:
    return " ".join(_LEGEND[header] for header in table.headers if header in _LEGEND)


def sum_table(report: Fields) -> Table:
    rows = [[name, figure(row.gap), figure(row.error)] for name, row in report.sums.items()]
    return Table(["method", "gap to joint gradient", "error against exact sum"], rows)
