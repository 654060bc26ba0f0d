"""report.html in a real browser, with mouse, keyboard, a narrow viewport and printing."""

import shutil
import struct
import subprocess
from base64 import b64decode

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
PHONE = {"width": 390, "height": 800}
RECORD = "scenarios/net/variant=base_ff,layers=57.predicted-paper.json"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser, run_directory, tmp_path):
    """A copy of report.html without the run's other files. A JavaScript error fails the test."""
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda alert: errors.append(alert.message))
    shutil.copy(run_directory / "report.html", tmp_path)
    page.goto((tmp_path / "report.html").as_uri())
    yield page
    page.close()
    assert errors == []


def expand_details(page):
    page.evaluate("document.querySelectorAll('details').forEach((details) => details.open = true)")


def find_long_table(page):
    """The 60 peaks that were predicted for the GPU, two of which do not fit."""
    expand_details(page)
    return page.locator("details", has_text="All peaks").first.locator("table").nth(1)


def get_focused_text(page):
    return page.evaluate("document.activeElement.textContent")


def test_claims_sort_by_size_across_units_and_empty_cells_stay_last(page):
    heading, cells = (
        page.locator(".claims").get_by_role("button", name="this run"),
        ".claims [data-name='this run'] a",
    )
    heading.click()
    assert page.locator(cells).all_inner_texts() == ["2 MB", "≤ 64 MB", "2.85 GB"]
    heading.click()
    assert page.locator(cells).all_inner_texts() == ["2.85 GB", "≤ 64 MB", "2 MB"]
    expect(page.locator(".claims tbody tr").last).to_contain_text("not tested")


def test_scenarios_that_did_not_fit_sort_last(page):
    table = find_long_table(page)
    for _ in range(2):
        table.get_by_role("button", name="peak").click()
    peaks = table.locator("tbody td:nth-child(2)").all_inner_texts()
    assert peaks[:2] + peaks[-3:] == ["2.85 GB", "2.8 GB", "≥ 1 MB", *["out of GPU memory"] * 2]


def test_a_number_opens_its_record_at_that_number_and_back_returns_to_it(page):
    number = find_long_table(page).get_by_role("link", name="2.85 GB")
    number.scroll_into_view_if_needed()
    before = number.bounding_box()
    number.click()
    first = page.locator("dialog tr").first
    expect(first).to_be_in_viewport()
    assert first.inner_text().split() == ["peak_bytes", "2,850,000,000"]
    expect(page.locator("dialog h2")).to_have_text(RECORD)
    page.go_back()
    expect(page.locator("dialog")).to_be_hidden()
    expect(number).to_be_focused()
    assert number.bounding_box() == before
    page.go_forward()
    expect(page.locator("dialog h2")).to_be_visible()


def test_a_derived_number_lists_its_records(page):
    page.locator(".claims").get_by_role("link", name="2 MB").click()
    values = page.locator("dialog td").all_inner_texts()
    assert values == [f"peak_bytes: {n},000,000" for n in (5, 9, 13)]
    page.locator("dialog a").last.click()
    expect(page.locator("dialog .highlighted")).to_contain_text("13,000,000")
    page.go_back()
    expect(page.locator("dialog td")).to_have_count(3)
    page.locator("dialog a").first.click()
    page.get_by_role("button", name="Close").click()
    expect(page.locator("dialog")).to_be_hidden()


def test_hashes_come_last_and_a_failure_shows_its_error(page):
    page.get_by_role("link", name="3 MB", exact=True).first.click()
    assert page.locator("dialog th").all_inner_texts()[-1] == "key"
    page.keyboard.press("Escape")
    page.get_by_role("link", name="failed").first.click()
    expect(page.locator("dialog .highlighted")).to_contain_text("OSError")


def test_a_url_fragment_opens_a_record(page):
    url = f"{page.url}#{RECORD}"
    page.goto("about:blank")
    page.goto(url)
    expect(page.locator("dialog h2")).to_have_text(RECORD)
    page.keyboard.press("Escape")
    expect(page.locator("h1")).to_be_visible()
    expect(page.locator("dialog")).to_be_hidden()


def test_a_table_is_one_tab_stop_and_the_arrow_keys_reach_its_numbers(page):
    table = find_long_table(page)
    table.get_by_role("button").first.focus()
    for key in ("ArrowRight", "Enter", "Enter", "ArrowDown", "ArrowDown"):
        page.keyboard.press(key)
    assert get_focused_text(page) == "2.8 GB"
    page.keyboard.press("Enter")
    expect(page.locator("dialog .highlighted")).to_contain_text("2,800,000,000")
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_be_hidden()
    assert get_focused_text(page) == "2.8 GB"
    page.keyboard.press("Tab")
    assert not table.evaluate("(table) => table.contains(document.activeElement)")
    page.keyboard.press("Shift+Tab")
    assert get_focused_text(page) == "2.8 GB"


def test_on_a_phone_nothing_overflows_and_figures_stay_legible(page):
    page.set_viewport_size(PHONE)
    expand_details(page)
    page.wait_for_function("document.querySelector('img').naturalWidth === 680")  # one column
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    for source, pixels in page.evaluate("[...document.images].map((i) => [i.currentSrc, i.width])"):
        (dots,) = struct.unpack_from(">I", b64decode(source.partition(",")[2]), 16)
        assert pixels / dots * 200 * 8 / 72 >= 9  # 8-point text, drawn at 200 DPI
    for box in page.locator("section > figure img").all():
        assert box.bounding_box()["width"] <= PHONE["width"]


def test_on_a_phone_a_scrolled_table_keeps_its_row_names(page):
    page.set_viewport_size(PHONE)
    expand_details(page)
    scroll = page.locator("details", has_text="On the GPU").first.locator(".scroll")
    name = scroll.locator("tbody th").first
    left = name.bounding_box()["x"]
    assert scroll.evaluate("(box) => { box.scrollLeft = 999; return box.scrollLeft; }") > 50
    assert name.bounding_box()["x"] == pytest.approx(left, abs=1)


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext")
def test_printing_keeps_every_row_and_column(page, tmp_path):
    page.pdf(path=tmp_path / "page.pdf", format="A4")
    printed = subprocess.check_output(
        ["pdftotext", "-layout", tmp_path / "page.pdf", "-"], text=True
    )
    text = " ".join(printed.split())
    for layers in range(1, 19):
        peak = 50 * layers
        row = f"{peak} MB {peak + 1} MB {peak + 21} MB yes {(2879 - peak) / 1000:.3g} GB"
        assert f"base_ff, layers={layers} {row}" in text
    assert "base_ff, layers=59 no 80 MB" in text
    assert page.locator("details[open]").count() == 1  # as before: only the list of changes


def open_number(page, block_title, text):
    """Click the first number `text` under `block_title`, and return the dialog's evidence."""
    expand_details(page)
    block = page.locator("details", has=page.locator("summary", has_text=block_title)).first
    block.get_by_role("link", name=text, exact=True).first.click()
    rows = page.locator("dialog .highlighted").all_inner_texts()
    evidence = (
        page.locator("dialog .derivation").all_inner_texts(),
        [row.split("\t") for row in rows],
    )
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_be_hidden()
    return evidence


def test_every_number_opens_its_value_or_its_derivation(page):
    link_count, failures = page.evaluate("""() => {
        const links = [...document.querySelectorAll("main td > a[data-sources]")];
        const lacksEvidence = (link) => {
            const derivation = JSON.parse(link.dataset.derivation ?? "null");
            const values = JSON.parse(link.dataset.sources)
                .flatMap(([path, field]) => selectFields(path, field)).map(([, value]) => value);
            if (derivation) return !values.length && !derivation.operands.length;
            const number = link.parentNode.dataset.number;
            return number ? !values.includes(Number(number)) : !values.length;
        };
        return [links.length, links.filter(lacksEvidence).map((link) => link.outerHTML)];
    }""")
    assert link_count > 400
    assert failures == []


def test_a_difference_shows_both_operands(page):
    assert open_number(page, "Memory over time", "8 MB") == (
        ["rss.high_water_bytes minus rss.start_bytes is 8,000,000 bytes."],
        [["rss.high_water_bytes", "9,000,000"], ["rss.start_bytes", "1,000,000"]],
    )


def test_paper_scale_has_a_module_table_whose_sums_list_their_modules(page):
    [text], rows = open_number(page, "Peak by module", "≈ 1 MB")
    assert "parameters over 20 modules" in text
    assert rows == [*([f"blocks.{n}", "50,000"] for n in range(7)), ["13 more", "650,000"]]
    block = page.locator("details", has_text="Peak by module").first
    expect(block.locator(".caption").last).to_contain_text("full (paper) scale")
    assert block.locator("dt").all_inner_texts() == ["parameters", "other"]
    expect(page.locator("summary", has_text="Peak by module")).to_have_count(1)


def test_a_leak_total_that_differs_from_rate_times_steps_says_why(page):
    # 20 B for each of 99 steps, plus 9,620 B in the second step.
    row = page.locator("tr", has_text="healthy").first
    expect(row).to_contain_text("11.6 kB 10 kB of it in the first 20 steps")
    row.get_by_role("link", name="11.6 kB").click()
    assert page.locator("dialog .highlighted").inner_text().split("\t") == ["malloc heap", "11,600"]
    expect(page.locator("tr", has_text="planted").first).not_to_contain_text("of it")


def test_no_link_is_dead_in_a_page_that_was_sent_alone(page):
    expect(page.locator("a[href^=scenarios]")).to_have_count(0)
    page.get_by_role("link", name="3 MB", exact=True).first.click()
    expect(page.locator("dialog")).to_contain_text("The record file")
    expect(page.locator("dialog a")).to_have_count(0)
    assert page.locator("a:not([href^='#'])").get_attribute("href") == "https://example.org/paper"


def test_reloading_and_returning_from_the_record_file_keep_the_position(page, run_directory):
    page.goto((run_directory / "report.html").as_uri())
    block = page.locator("details", has_text="All peaks").first
    block.locator("summary").click()
    table = block.locator("table").nth(1)
    table.get_by_role("button", name="peak").click()
    number = table.get_by_role("link", name="2.85 GB")
    number.scroll_into_view_if_needed()
    position = number.bounding_box()
    page.reload()
    assert number.bounding_box() == position
    number.click()
    page.get_by_role("link", name="The record file").click()
    expect(page.locator("body")).to_contain_text('"peak_bytes":2850000000')
    page.go_back()
    expect(page.locator("dialog h2")).to_have_text(RECORD)
    page.get_by_role("button", name="Close").click()
    expect(number).to_be_focused()
    assert number.bounding_box() == position
    assert page.locator("details[open]").count() == 2  # and the list of changes


def test_on_a_phone_the_claims_can_be_sorted_with_the_keyboard(page):
    page.set_viewport_size({"width": 640, "height": 800})
    page.locator("nav a").last.focus()
    for key in ("Tab", "ArrowRight", "ArrowRight", "ArrowRight", "Enter", "Enter"):
        page.keyboard.press(key)
    values = page.locator(".claims [data-name='this run'] a").all_inner_texts()
    assert values == ["2.85 GB", "≤ 64 MB", "2 MB"]


def test_the_environment_tells_a_real_gpu_from_a_virtual_one(page):
    rows = dict(row.split("\t") for row in page.locator(".environment tbody tr").all_inner_texts())
    assert rows["gpu"] == "NVIDIA T4"
    assert rows["virtual GPU"].startswith("a100-40gb; t4\nSimulated")


@pytest.mark.parametrize(
    ("block_title", "text", "expected"),
    [
        ("All peaks", "out of host memory", [["reason", "over the limit"]]),
        ("All peaks", "out of GPU memory", [["reason", "the GPU is full"]]),
        ("Peak by rank", "1.23 MB", [["ranks.1.peak_bytes", "1,234,000"]]),
    ],
)
def test_an_out_of_memory_scenario_and_a_rank_open_their_fields(page, block_title, text, expected):
    assert open_number(page, block_title, text) == ([], expected)


def test_a_real_gpu_shows_its_headroom_and_its_prediction_error(page):
    section = page.locator("section", has=page.locator("#experiment-gpu"))
    expand_details(page)
    section.get_by_role("link", name="479 MB").click()
    expect(page.locator("dialog .highlighted td")).to_have_text(["900,000,000", "421,000,000"])
    page.keyboard.press("Escape")
    section.get_by_role("link", name="-0.95%").click()
    expect(page.locator("dialog td")).to_contain_text(["417,000,000", "421,000,000"])


def test_a_regression_opens_the_record_of_each_run(page):
    section = page.locator("section", has=page.locator("#comparison"))
    expect(section.locator(".answer")).to_contain_text("does not match the reference in 1 scenario")
    expect(section.locator(".bad")).to_have_text("regression")
    section.get_by_role("link", name="+50.0%").click()
    expect(page.locator("dialog td")).to_contain_text(["3,000,001", "2,000,000"])
    page.locator("dialog a").last.click()
    expect(page.locator("dialog .warning")).to_contain_text("someone else's")


def test_a_peak_and_a_failure_show_their_moment_and_their_causes(page):
    expand_details(page)
    expected_texts = {
        "All peaks": ["in train, forward pass, step 2 …/net.py:4"],
        "Peak by category": ["logits and loss 700 kB"],
        "Causes and remedies": ["backward pass, step 7, net.py:8", "losses (list of 6): 900 MB"],
    }
    for title, texts in expected_texts.items():
        for text in texts:
            expect(page.locator("details", has_text=title).first).to_contain_text(text)
