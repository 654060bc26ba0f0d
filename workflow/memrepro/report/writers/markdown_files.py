"""Renders summary.md, claims.md and comparison.md."""

from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from memrepro.analysis.compare import Comparison
from memrepro.report.content import claim_tables, summaries
from memrepro.report.content import comparison as comparison_text
from memrepro.report.markup import Table, escape_markdown, format_list, format_markdown_table
from memrepro.report.sections import ReportContent, Section


def _render_document(content: ReportContent, title: str, blocks: list[str]) -> str:
    heading = f"# {title}: {escape_markdown(content.run.manifest.name)}"
    provenance = escape_markdown(summaries.format_provenance(content.run))
    warnings = [f"**{text}**" for text in content.warnings]
    return "\n\n".join(filter(None, [heading, provenance, *warnings, *blocks])) + "\n"


def _render_table(table: Table) -> str:
    return f"{escape_markdown(table.caption)}\n\n{format_markdown_table(table)}"


def _render_list(items: Iterable[str]) -> str:
    return "\n".join(f"- {escape_markdown(item)}" for item in items)


def _render_section(section: Section) -> Iterator[str]:
    yield f"## {escape_markdown(section.title)}\n\n**{escape_markdown(section.question)}**"
    yield from map(escape_markdown, (section.answer, section.note))
    yield from map(_render_table, section.tables)
    items = [f"{k}: {text}" for terms in section.glossaries.values() for k, text in terms.items()]
    for text, sources in section.warnings.items():
        items.append(
            f"{text} ({format_list([PurePosixPath(path).stem for path, _ in sources], 2)})"
        )
    yield _render_list(items)
    for block in section.details:
        if block.tables:
            yield from (f"### {block.title}", escape_markdown(block.help))
            yield from map(_render_table, block.tables)
            yield _render_list(f"{term}: {text}" for term, text in block.glossary.items())


def render_summary_markdown(content: ReportContent) -> str:
    blocks = ["Sizes are decimal: 1 MB is 1,000,000 bytes. summary.csv has the exact values."]
    blocks += [block for section in content.sections for block in _render_section(section)]
    return _render_document(content, "Summary", blocks)


def render_claims_markdown(content: ReportContent) -> str:
    blocks = [escape_markdown(claim_tables.summarize_verdicts(content.claim_results))]
    if content.claim_results:
        blocks.append(format_markdown_table(claim_tables.build_claim_table(content.claim_results)))
    return _render_document(content, "Published claims", blocks)


def render_comparison_markdown(comparison: Comparison | None) -> str:
    if comparison is None:
        return f"# Comparison with the reference\n\n{comparison_text.NO_COMMON_SCENARIOS}\n"
    text = comparison_text.render_comparison(comparison, comparison_text.RUN_LABELS)
    heading, _, body = text.partition("\n\n")
    return f"{heading}\n\n{comparison_text.REFERENCE_NOTICE}\n\n{body}"
