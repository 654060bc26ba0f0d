"""The files that `rebuild_report` writes, checked with CSV, Markdown, HTML and LaTeX parsers."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from integration.report.mixed_run import UNSAFE_TEXT, make_mixed_run
from markdown_it import MarkdownIt
from run_factory import (
    MB,
    make_claim,
    make_environment,
    make_line,
    make_result,
    make_run,
    write_run,
)

from memrepro.report.markup import escape_markdown
from memrepro.report.outputs import list_figure_names
from memrepro.report.rebuild import rebuild_report
from memrepro.report.sections import build_content
from memrepro.report.writers.latex_files import render_claims_tex

PAPER_SOURCE = r"""\documentclass{article}\usepackage{booktabs,graphicx}\input{macros}
\begin{document}Slope: \memrepro{slope/net/measured-small/base_ff}.
\begin{figure}\includegraphics[width=\linewidth]{figures/net}\end{figure}
\input{claims}\input{summary}\clearpage\appendix\input{appendix}\end{document}"""


class ParsedHtml(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


def parse_markdown(text):
    return ParsedHtml(MarkdownIt().enable(["table", "strikethrough"]).render(text))


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def read_files(directory):
    return {p.relative_to(directory): p.read_bytes() for p in directory.rglob("*") if p.is_file()}


def test_every_figure_comes_in_both_formats_and_none_is_drawn_of_absent_modules(run_directory):
    names = [
        name
        for figure_names in list_figure_names(make_mixed_run().manifest).values()
        for name in figure_names
    ]
    assert {"leaks_narrow", "net_timeline", "gpu_predicted_vs_measured"} <= set(names)
    expected = {f"{name}.{extension}" for name in names for extension in ("pdf", "png")}
    expected -= {
        f"{name}_modules.{extension}" for name in ("bars", "gpu") for extension in ("pdf", "png")
    }
    assert {path.name for path in (run_directory / "figures").glob("[!.]*")} == expected


def test_the_csv_has_integer_bytes_failures_and_fits_and_escapes_formulas(run_directory):
    summary = read_csv(run_directory / "summary.csv")
    assert len(summary) == len(make_mixed_run().results)
    actual = [(row["status"], row["peak_bytes"]) for row in summary[:3]]
    assert actual == [("ok", "3000001"), ("oom", ""), ("failed", "")]
    assert (
        summary[0]["params.variant"]
        == read_csv(run_directory / "claims.csv")[0]["text"]
        == f"'{UNSAFE_TEXT}"
    )
    assert summary[0][f"metrics.{UNSAFE_TEXT}"] == "-0.5"
    assert float(summary[3]["fit.bytes_per_x"]) == 2 * MB


@pytest.mark.parametrize("name", ["summary.md", "claims.md"])
def test_user_text_is_escaped_in_markdown(run_directory, name):
    page = parse_markdown((run_directory / name).read_text())
    assert UNSAFE_TEXT in "".join(page.texts)
    assert not {"script", "em"} & {tag for tag, _ in page.tags}


@given(st.text(st.sampled_from(r"ab1 _*`\|<>[]()!&#;~$"), min_size=1).filter(str.strip))
def test_any_text_round_trips_through_a_markdown_cell(text):
    page = parse_markdown(f"| {escape_markdown(text)} |\n| --- |")
    assert "".join(page.texts).strip() == " ".join(text.split())


def test_the_page_is_self_contained_and_each_link_has_its_record(run_directory):
    html = (run_directory / "report.html").read_text()
    page = ParsedHtml(html)
    assert UNSAFE_TEXT in page.texts
    assert [tag for tag, _ in page.tags].count("script") == 2
    assert all(attrs["src"].startswith("data:") for _, attrs in page.tags if "src" in attrs)
    ids = {attrs["id"] for _, attrs in page.tags if "id" in attrs}
    anchors = {unquote(attrs.get("href", "")) for _, attrs in page.tags}
    assert {link[1:] for link in anchors if link.startswith("#")} <= ids
    records = json.loads(re.search(r'id="records">(.*?)</script>', html)[1])
    links = [json.loads(attrs["data-sources"]) for _, attrs in page.tags if "data-sources" in attrs]
    assert {path for sources in links for path, _ in sources} == set(records)
    assert {entry.path for entry in make_mixed_run().manifest.scenarios} < set(records)
    order = re.findall(r'<h2 id="([^"]+)"', html)
    assert order[:3] == ["claims", "experiment-net", "experiment-leaks"]


@pytest.mark.parametrize("name", ["report.html", "summary.md", "summary.tex"])
def test_every_format_states_what_its_values_exclude(run_directory, name):
    text = (run_directory / name).read_text()
    for command, sign in {"geq": "≥", "leq": "≤", "approx": "≈"}.items():
        text = text.replace(rf"\ensuremath{{\{command}}}", sign)
    expected = [
        "out of host memory",
        "≥ 1 MB",
        "≤ 64 MB",
        "≈ 8 MB",
        "may be too high",
        "metric.preds",
    ]
    expected += ["for the a100-40gb GPU", "on the NVIDIA T4 GPU", "Pinned but not contained"]
    expected += ["900 MB of mapped data", "300 MB in child processes", "as expected"]
    expected += ["2 ranks", "rank 1", "1.23 MB"]
    if name != "summary.tex":
        expected += ["timed out", "failed", "OSError", "Notice:", "2027-01-04", "0123456789"]
    assert [phrase for phrase in expected if phrase not in text] == []
    assert "Unpinned" not in text


def test_latex_omits_empty_rows_and_counts_them(run_directory):
    text = (run_directory / "summary.tex").read_text()
    assert "timed out" not in text
    assert "Omitted: 1 row with no result." in text
    assert "Peak memory of tensors and arrays." in text


def test_latex_has_all_gpu_metrics_and_the_prediction_error(run_directory):
    text = (run_directory / "summary.tex").read_text()
    assert "batch=4 & 400 MB & 401 MB & 421 MB & yes & 479 MB" in text
    assert "batch=4 & reserved & 421 MB & 417 MB & -0.95" in text


def test_no_file_contains_an_absolute_path(run_directory):
    for path in run_directory.glob("*.*"):
        if path.name != "run.json":
            assert not re.search(
                rf"/home|lovelace|{re.escape(str(run_directory))}", path.read_text()
            )


def test_the_reference_is_labeled_as_someone_elses(run_directory):
    for name in ("comparison.md", "report.html"):
        text = (run_directory / name).read_text()
        assert "The reference is someone else" in text
        assert "Regression in 1 of" in text


def test_the_appendix_is_filled_from_the_run(run_directory):
    text = (run_directory / "appendix.tex").read_text()
    expected = [
        "Test CPU",
        "torch 2.14.1",
        "90 s",
        "a100-40gb and the t4 are predicted",
        "not contained",
        "9 MB of host",
        "Expected: 2 MB",
    ]
    expected += ["scale=small device=cuda", "scale=paper device=cuda"]
    expected += ["data.bin", "c0ffeec0ffee"]
    assert [phrase for phrase in expected if phrase not in text] == []
    assert "gone.txt" not in text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_the_latex_compiles_in_a_sample_paper(run_directory, tmp_path):
    def compile_latex(source):
        (tmp_path / "paper.tex").write_text(source)
        command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
        inputs = os.environ | {"TEXINPUTS": f".:{run_directory}:"}
        return subprocess.run(command, cwd=tmp_path, env=inputs, capture_output=True, text=True)

    process = compile_latex(PAPER_SOURCE)
    assert process.returncode == 0, process.stdout
    assert "Float too large" not in process.stdout
    if shutil.which("pdftotext"):
        text = subprocess.check_output(["pdftotext", tmp_path / "paper.pdf", "-"], text=True)
        assert "Slope: 2 MB." in text
        assert "=<script>alert(1)</script>" in text
        assert "5%" in text
    assert "no value called" in compile_latex(PAPER_SOURCE.replace("base_ff}", "gone}")).stdout


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_long_claims_continue_in_tables_that_fit_a_plain_page(tmp_path):
    text = "Training needs about this much memory on each of several devices, " * 2
    claim = make_claim(MB).model_copy(update={"text": text, "source": f"gist {'0a' * 20}"})
    run = make_run([make_result({}, MB)], claims={f"claim{n}": claim for n in range(8)})
    (tmp_path / "claims.tex").write_text(source := render_claims_tex(build_content(run)))
    assert source.count("gist") == 8
    paper = (
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{claims}\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", paper]
    log = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert re.findall("Float too large|Overfull", log) == []


def test_another_process_and_directory_give_the_same_bytes_without_torch(run_directory, tmp_path):
    code = (
        "import pathlib, sys; from memrepro.report.rebuild import rebuild_report;"
        "rebuild_report(*map(pathlib.Path, sys.argv[1:])); assert 'torch' not in sys.modules"
    )
    directories = [
        write_run(make_mixed_run(), tmp_path / "é b"),
        run_directory.parent / "reference",
    ]
    environment = os.environ | {"PYTHONHASHSEED": "7", "SOURCE_DATE_EPOCH": "1"}
    subprocess.run([sys.executable, "-c", code, *directories], check=True, env=environment)
    assert read_files(directories[0]) == read_files(run_directory)


def test_one_unpinned_scenario_with_an_unrelated_reference(run_directory, tmp_path):
    unpinned = make_environment(image="none", image_id=None)
    write_run(make_run([make_result({}, MB, "mine", environment=unpinned)], image="none"), tmp_path)
    rebuild_report(tmp_path, run_directory)
    assert "no scenario in common" in (tmp_path / "comparison.md").read_text()
    assert (tmp_path / "figures/mine.png").read_bytes().startswith(b"\x89PNG")
    for name in ("report.html", "summary.md", "summary.tex", "claims.md", "appendix.tex"):
        assert "unpinned" in (tmp_path / name).read_text().lower()
    rebuild_report(tmp_path)
    assert not (tmp_path / "comparison.md").exists()


def test_a_run_in_which_everything_failed_still_has_a_report(tmp_path):
    results = [*make_line("a", 0, 0, error="boom"), make_result({}, None, "bar", error="boom")]
    results += [make_result({}, None, "leaks", error="boom")]
    rebuild_report(
        write_run(make_run(results, {"leaks": {"test": "leak"}}, {"one": make_claim(1)}), tmp_path)
    )
    assert {row["status"] for row in read_csv(tmp_path / "summary.csv")} == {"failed"}
    assert read_csv(tmp_path / "claims.csv")[0]["verdict"] == "not tested"
    assert len(list(tmp_path.glob("figures/*.png"))) == 4 + 4 + 2
