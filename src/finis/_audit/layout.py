"""An audit laid out for people: a paragraph for each finding, however many objects it has."""

from __future__ import annotations

from finis._audit.result import Audit, Finding
from finis._base.text import count, some_of
from finis._diagnosis.layout import Line, Span, counted, remedy_lines, row, unseen_lines

_NAMED = 3


def lay_out(audit: Audit) -> list[Line]:
    errors = sum(finding.severity == "error" for finding in audit.findings)
    verdict = f"{count(errors, 'error')} and {count(len(audit.findings) - errors, 'warning')}."
    if not audit.findings:
        verdict = f"Nothing{' that could be read' * bool(audit.unseen)} would hang or leak."
    lines = [[Span(verdict, "headline")]]
    for finding in audit.findings:
        lines += [[], *_paragraph(finding)]
    return lines + unseen_lines(audit.unseen)


def _paragraph(finding: Finding) -> list[Line]:
    severity = Span(f"{finding.severity} ", "bad" if finding.severity == "error" else "cause")
    title = [
        severity,
        Span(counted(finding.objects), "headline"),
        Span(f"  {finding.check}", "quiet"),
    ]
    lines = [title, [Span("  "), Span(finding.detail[0].upper() + finding.detail[1:])]]
    if len(finding.objects) > 1:
        lines.append(row("which", some_of(finding.objects, _NAMED)))
    lines += (row(*fact.split(": ", 1)) for fact in finding.evidence)
    return lines + [[Span("  "), *line] for line in remedy_lines(finding.advice, finding.remedies)]
