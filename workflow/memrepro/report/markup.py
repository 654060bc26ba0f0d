"""The table model, text helpers, and the escaping of user text for CSV, Markdown and LaTeX."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

Sources = Sequence[tuple[str, str]]
"""(record path, field) for each value that something is computed from."""
_URL_PATTERNS = (
    (r"\b(https?://\S+)", ""),
    (r"\b(10\.\d{4,}/\S+)", "https://doi.org/"),
    (r"\barxiv:\s*(\d{4}\.\d{4,5}(v\d+)?)", "https://arxiv.org/abs/"),
    (r"(?<![^\s(])(([a-z\d-]+\.)+[a-z]{2,}/\S+)", "https://"),
)


@dataclass(frozen=True)
class Derivation:
    """How a number that no record contains is computed from its `sources`."""

    text: str
    operands: Sequence[tuple[str, float]] = ()
    """(label, value) for each operand that is not among the fields that the page embeds."""


@dataclass(frozen=True)
class Cell:
    text: str = ""
    number: float | None = None
    """The sort key. Columns with numbers are right-aligned."""
    sources: Sources = ()
    badge: str = ""
    """A CSS class on the page: `good`, `bad` or `neutral`."""
    note: str = ""
    note_url: str | None = None
    derivation: Derivation | None = None

    @property
    def text_with_note(self) -> str:
        return add_note(self.text, self.note) if self.text else ""


Row = dict[str, Cell]
"""Cells by column heading."""


@dataclass(frozen=True)
class Table:
    caption: str
    header: list[str]
    rows: list[list[Cell]]

    @property
    def numeric_columns(self) -> list[bool]:
        columns = range(len(self.header))
        return [any(row[index].number is not None for row in self.rows) for index in columns]


def build_table(caption: str, rows: Sequence[Row]) -> Table:
    """Columns are ordered as in the longest of `rows`. Empty columns are dropped."""
    nonempty = {heading for row in rows for heading, cell in row.items() if cell.text}
    headings = (heading for row in sorted(rows, key=len, reverse=True) for heading in row)
    header = [heading for heading in dict.fromkeys(headings) if heading in nonempty]
    return Table(caption, header, [[row.get(name, Cell()) for name in header] for row in rows])


def format_sentence(text: str) -> str:
    """Capitalize `text` and add a period. `text` must not start with a user-defined name."""
    return add_period(text[:1].upper() + text[1:])


def add_period(text: str) -> str:
    return text if text.endswith((".", "?", "!")) else f"{text}."


def add_note(text: str, note: str | None) -> str:
    return f"{text} ({note})" if note else text


def join_nonempty(separator: str, texts: Iterable[str | None]) -> str:
    return separator.join(filter(None, texts))


def format_list(items: Sequence[str], max_items: int = 6) -> str:
    """As in `a, b and c`, or `a, b and 7 more`."""
    if len(items) > max_items:
        items = [*items[: max_items - 1], f"{len(items) - max_items + 1} more"]
    return join_nonempty(" and ", [", ".join(items[:-1]), *items[-1:]])


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def truncate_middle(text: str, max_length: int) -> str:
    """Collapse `text` to one line and elide its middle, where similar names differ least."""
    text = re.sub(r"[\x00-\x20\x7f]+", " ", text).strip()
    half = (max_length - 1) // 2
    return text if len(text) <= max_length else f"{text[:half]}…{text[-half:]}"


def redact_directories(text: str) -> str:
    """Reduce absolute paths in `text` to their base names, since they identify the user."""
    if "/" not in text:
        return text
    text = re.sub(r"""(?<=["'])/[^"'\n]*/""", "…/", text)
    return re.sub(r"""(?<![^\s=(\[])/[^\s"']*/""", "…/", text)


def find_url(text: str) -> str | None:
    """Return an HTTP URL for the first URL, DOI, arXiv number or `host/path` in `text`."""
    for pattern, prefix in _URL_PATTERNS:
        if match := re.search(pattern, text, re.IGNORECASE):
            url = match[1].rstrip(".,;:")
            return prefix + (url.removesuffix(")") if url.count(")") > url.count("(") else url)
    return None


def escape_csv(value: object) -> object:
    """Prevent a spreadsheet from evaluating `value` as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def escape_markdown(text: str) -> str:
    # An underscore inside a word is never emphasis, and is more readable unescaped in a terminal.
    special = r"[\\`*\[\]<>|$~&#]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special, r"\\\g<0>", " ".join(text.split()))


def format_markdown_table(table: Table) -> str:
    columns = []
    for index, is_numeric in enumerate(table.numeric_columns):
        texts = [table.header[index], *(row[index].text_with_note for row in table.rows)]
        texts = [escape_markdown(text) for text in texts]
        width = min(60, max(3, *map(len, texts)))
        texts.insert(1, "-" * (width - 1) + (":" if is_numeric else "-"))
        columns.append([text.rjust(width) if is_numeric else text.ljust(width) for text in texts])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


_TEX_ESCAPES = {char: "\\" + char for char in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "/": r"/\allowbreak{}",
    # Without braces, the \\ that ends the previous row would parse these as its options.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "≥": r"\ensuremath{\geq}",
    "≤": r"\ensuremath{\leq}",
    "≈": r"\ensuremath{\approx}",
    "±": r"\ensuremath{\pm}",
    "×": r"\ensuremath{\times}",
    "−": r"\ensuremath{-}",
    "µ": r"\ensuremath{\mu}",
    "…": r"\dots{}",
    "–": r"\textendash{}",
    "—": r"\textemdash{}",
    "’": "'",
    "“": "``",
    "”": "''",
    "ß": r"\ss{}",
    "ø": r"\o{}",
    "Ø": r"\O{}",
    "ł": r"\l{}",
    "Ł": r"\L{}",
    "æ": r"\ae{}",
}
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)


def escape_tex(text: str) -> str:
    """Encode `text` as ASCII that needs no package. Unsupported characters become `[U+XXXX]`."""
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    text = re.sub("-(?=-)", "-{}", "".join(map(_escape_tex_char, text)))
    # A hash is wider than a table's column.
    return re.sub("[0-9a-f]{16}(?=[0-9a-f])", r"\g<0>\\allowbreak{}", text)


def _escape_tex_char(char: str) -> str:
    if char in _TEX_ESCAPES:
        return _TEX_ESCAPES[char]
    if char.isascii() and char.isprintable():
        return char
    base, *accents = list(unicodedata.normalize("NFD", char))
    if base.isascii() and base.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        return f"\\{_ACCENTS[accents[0]]}{{{base}}}"
    return f"{{[}}U+{ord(char):04X}{{]}}"
