"""A report as text: the verdict, the causes with their remedies, then the tables."""

from __future__ import annotations

from funcgrad.report.fields import Fields, Verdict
from funcgrad.report.tables import Table, figure, paragraph, table_text


def report_text(report: Fields) -> str:
    head = [f"{report.verdict.value.upper()}: {report.summary}", gap_sentence(report)]
    blocks = ["\n".join(paragraph(line) for line in head if line)]
    if report.audited:
        blocks.insert(0, paragraph(report.audited, "Audited: "))
    for cause in report.causes:
        lines = [paragraph(f"[{cause.code}] {cause.message}", "Cause: ")]
        lines += [paragraph(cause.where, "Where: ")] if cause.where else []
        lines += [paragraph(cause.remedy, "Fix:   ")] if cause.remedy else []
        blocks.append("\n".join(lines))
    if report.parameters:
        blocks.append(table_text(parameter_table(report)))
    if report.sums and report.verdict is not Verdict.MISMATCH:  # No sum would cure a bug.
        blocks.append(f"{table_text(sum_table(report))}\n{paragraph(split_sentence(report))}")
    foot = [paragraph(text, f"{label}: ") for label, text in footnotes(report)]
    blocks.append("\n".join([*foot, paragraph(report.evidence, "Evidence: ")]))
    return "\n\n".join(blocks)


def gap_sentence(report: Fields) -> str:
    if report.gap is None or report.verdict in (Verdict.IDENTICAL, Verdict.NONFINITE):
        return ""
    text = f"The relative gap is {figure(report.gap)}"
    if report.replay_gap is not None:
        text += f", and {figure(report.replay_gap)} in float64"
    if (
        report.rounding is not None
        and report.verdict is Verdict.MISMATCH
        and report.rounding >= report.gap
    ):
        text += ". Rounding hides the difference in the working precision, but not in float64"
    elif report.rounding is not None:
        text += f". Rounding explains up to {figure(report.rounding)}"
    return text + "."


def footnotes(report: Fields) -> list[tuple[str, str]]:
    """The notes, and what the verdict is worth, as labelled sentences."""
    lines = [("Note", note) for note in report.notes if note not in report.unchecked]
    if report.sensitivity is not None and report.verdict is not Verdict.MISMATCH:
        seen = f"an error of {report.sensitivity:.1e} in any one gradient would have been caught."
        lines.append(("Sensitivity", seen))
    return lines + [("Not checked", sentence) for sentence in report.unchecked]


def split_sentence(report: Fields) -> str:
    return (
        f"Adding the parts contributed {figure(report.gap_from_adding)}. A gap of "
        f"{figure(report.gap_from_backward)} arose inside the backward passes, and no summation "
        "method can cure that."
    )


def parameter_table(report: Fields) -> Table:
    rows = [
        [
            name,
            *map(figure, (row.norm, row.absolute_gap, row.gap, row.replay_gap)),
            "-" if row.digits is None else f"{row.digits:.1f}",
            row.verdict.value,
        ]
        for name, row in report.worst_first()
    ]
    headers = ["parameter", "norm", "abs gap", "rel gap", "in float64", "digits", "verdict"]
    return Table(headers, rows)


def sum_table(report: Fields) -> Table:
    rows = [[name, figure(row.gap), figure(row.error)] for name, row in report.sums.items()]
    return Table(["method", "gap to joint gradient", "error against exact sum"], rows)
