"""`memrepro compare` on the output of `--json`."""

import pytest
from run_factory import MB, make_environment, make_result
from support import run_cli


def write_records(path, *results):
    path.write_text("".join(f"{record.model_dump_json()}\n" for _, record in results))
    return path


@pytest.mark.parametrize(
    ("tolerance", "status"),
    [
        ([], 1),
        (["--tolerance=5%"], 0),
        (["--tolerance=3%"], 1),
        (["--tolerance=4MB"], 0),
        (["--tolerance=3MB"], 1),
    ],
)
def test_printed_records_are_compared_within_a_tolerance(tmp_path, tolerance, status):
    before = write_records(
        tmp_path / "a.json", make_result({"n": 1}, MB), make_result({"n": 2}, 100 * MB)
    )
    moved = make_result({"n": 2}, 104 * MB, workload="/another/checkout/net.py")
    process = run_cli(
        "compare",
        before,
        write_records(tmp_path / "b.json", moved, make_result({"n": 1}, MB)),
        *tolerance,
    )
    assert process.returncode == status, process.stderr
    assert "2 scenarios in common" in process.stdout
    assert ("net/n=2" in process.stdout) == bool(status)


@pytest.mark.parametrize(
    ("text", "option", "message"),
    [
        ("", "--tolerance=1%", "contains no record"),
        ("{record}\nepoch 1 done\n", "--tolerance=1%", "line 2"),
        ("{record}\n{record}\n", "--tolerance=1%", "net/default twice"),
        ("{record}", "--tolerance=5", "expected a percentage"),
        ("{record}", "--tolerance=-5%", "expected a percentage"),
    ],
)
def test_bad_printed_records_and_tolerances_are_named(tmp_path, text, option, message):
    path = tmp_path / "a.json"
    path.write_text(text.replace("{record}", make_result({}, MB)[1].model_dump_json()))
    process = run_cli("compare", path, path, option)
    assert (process.returncode, message in process.stderr) == (2, True), process.stderr


def test_the_changed_input_version_or_parameter_is_named(tmp_path):
    def write_version(name, peak, file_hash, torch_version, width):
        inputs = {"net.json": file_hash * 64, "same.py": "c" * 64, ".": file_hash * 64}
        environment = make_environment(versions={"torch": torch_version})
        return write_records(
            tmp_path / name,
            make_result({"n": 1}, peak, inputs=inputs),
            make_result({"n": 2}, peak, environment=environment),
            make_result({"n": 3, "width": width}, peak),
            make_result({"n": 4}, peak),
        )

    paths = write_version("a", MB, "a", "2.10", 8), write_version("b", 2 * MB, "b", "2.16", 9)
    lines = run_cli("compare", *paths).stdout.splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("| net/")]
    causes = {row[0].strip(): row[-1] for row in rows}
    assert causes["net/n=1"] == "input net.json"
    assert causes["net/n=2"] == "torch version (2.10 to 2.16)"
    assert causes["net/n=3, width=9"] == "parameter width (8 to 9)"
    assert causes["net/n=4"] == "no recorded input or setting"
