import re
import subprocess
import sys

import pytest
from support import IMAGE, collect_records, run_cli, write_file

BLOCK = "experiments:\n  e:\n    workload: w/block.py\n"
MAPS = "".join(f"k{n + 1}: &k{n + 1} {{a: *k{n}, b: *k{n}, c: *k{n}}}\n" for n in range(30))


def test_configfile_with_bom_crlf_and_yaml_1_2_scalars(project):
    write_file(
        project.root / "w/typed.py",
        """
        def setup(rate: float, count: int, mode: str, octal: int, flag: bool = True):
            return lambda: None
        """,
    )
    text = (
        f"\ufeffdevice: CPU\nimage: {IMAGE}\nexperiments:\n  mine:\n    workload: ./w/typed.py\n"
        "    params: {rate: 1e-3, count: 5_000, mode: off, octal: 010}\n"
    )
    (project.root / "mine.yaml").write_bytes(text.replace("\n", "\r\n").encode())
    overrides = "run=2027", "timeout=1e3", "experiments={mine: {steps: 3, params: {flag: false}}}"
    project.run("measure", "--configfile", "mine.yaml", "--config", *overrides)
    [(label, record)] = project.read_records(project.root / "results/2027").items()
    assert (label, record["steps"], record["limits"]["timeout_seconds"]) == (
        "mine/default",
        3,
        1000,
    )
    assert record["params"] == {
        "rate": 0.001,
        "count": 5000,
        "mode": "off",
        "octal": 10,
        "flag": False,
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("devise: cpu\n" + BLOCK, "unknown key 'devise'. Did you mean 'device'?"),
        ("image: cuda14\n" + BLOCK, "Did you mean 'cuda1"),
        (BLOCK + "    params: {nte: 1}", "experiments.e: .*Did you mean 'note'"),
        ("k0: &k0 {x: 1}\n" + MAPS, "aliases expand"),
        ("a: &a [*a]", "contains itself"),
        ("", "must hold keys"),
        ("device:\n\tcpu", "line 2"),
    ],
    ids=["key", "image", "parameter", "aliases", "recursion", "empty", "syntax"],
)
def test_invalid_config_fails_before_any_job(project, text, message):
    write_file(project.root / "config.yaml", text)
    output = project.run(ok=False).output
    assert re.search(f"error: .*{message}", output), output
    assert "Traceback" not in output
    assert not (project.root / "results").exists()


def test_exponential_aliases_are_rejected_before_snakemake_reads_them(tmp_path):
    bomb = write_file(tmp_path / "bomb.yaml", "k0: &k0 {x: 1}\n" + MAPS)
    command = [sys.executable, "-m", "memrepro.dag.snakemake_cli", "--configfile", bomb]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, "aliases expand" in result.stderr) == (2, True)


def test_cuda_without_a_gpu_fails_before_any_job(project):
    output = project.run(
        "--config", "device=CUDA", ok=False, env={"CUDA_VISIBLE_DEVICES": ""}
    ).output
    assert "no usable GPU: CUDA_VISIBLE_DEVICES='' hides every GPU" in output
    assert "rule measure" not in output


def test_values_never_reach_a_shell_or_escape_the_directory(project):
    notes = ["$(touch pwned)", "'; touch pwned; '", "../../../../x", "/", "a" * 300, "A", "a", ""]
    experiment = {"workload": "w/block.py", "params": {"note": notes}}
    project.configure({"e": experiment}, env={"X": "'; touch pwned; {x} $(touch pwned)"})
    project.run()
    assert sorted(record["params"]["note"] for record in project.read_records().values()) == sorted(
        notes
    )
    assert not list(project.root.parent.rglob("pwned"))


@pytest.mark.skipif(IMAGE == "none", reason="not testing in an image")
def test_host_variables_are_not_inherited_and_image_none_is_reported(project):
    write_file(
        project.root / "w/environ.py",
        """
        import os
        def setup():
            names = "MALLOC_ARENA_MAX", "PYTORCH_CUDA_ALLOC_CONF", "PYTHONPATH", "SECRET"
            return lambda: {"seen": sum(name in os.environ for name in names)}
        """,
    )
    project.configure({"environ": {"workload": "w/environ.py"}})
    write_file(project.root / "shadow/memray.py", "raise SystemExit('shadowed')")
    env = {"MALLOC_ARENA_MAX": "1", "PYTORCH_CUDA_ALLOC_CONF": "x", "APPTAINERENV_SECRET": "x"}
    project.run(
        "measure",
        "--apptainer-args=--no-umask",
        env=env | {"PYTHONPATH": str(project.root / "shadow")},
    )
    record = project.read_records()["environ/default"]
    assert (record["metrics"], record["environment"]["image"]) == ({"seen": 0}, IMAGE)
    assert project.run("--config", "image=none").counts == (1, 0)
    assert project.read_records()["environ/default"]["environment"]["image"] == "none"
    assert "unpinned" in (project.results / "report.html").read_text().lower()


def test_string_parameters_keep_their_source_text(project):
    write_file(
        project.root / "w/texts.py",
        """
        def setup(ver: str, code=None, quoted=None, rate=None, late=None, **more):
            return lambda: None
        """,
    )
    write_file(
        project.root / "config.yaml",
        f"""
        image: {IMAGE}
        experiments:
          e:
            workload: w/texts.py
            params: {{ver: [1.10, 1.1], code: 007, quoted: "7", rate: 1e-3, extra: "true"}}
        """,
    )
    project.run("measure", "--config", "experiments={e: {params: {late: 2.50}}}")
    shared_params = {"code": "007", "quoted": "7", "rate": 0.001, "late": 2.5, "extra": "true"}
    params_by_label = {label: record["params"] for label, record in project.read_records().items()}
    assert params_by_label == {
        f"e/ver={ver}": shared_params | {"ver": ver} for ver in ("1.10", "1.1")
    }


def test_unquoted_values_are_converted_to_types_known_only_after_import(tmp_path):
    file = write_file(
        tmp_path / "typed.py",
        """
        import functools, torch
        @functools.cache
        def setup(ver: str, code, rate, dtype: torch.dtype, other=torch.int8):
            return lambda: torch.empty(1000, dtype=dtype).view(other)
        """,
    )
    arguments = "ver=1.10", "code=007", "rate=1e-3", "other=uint8"
    half, double = collect_records("measure", file, *arguments, "dtype=bfloat16,torch.float64")
    assert (half["peak_bytes"], double["peak_bytes"]) == (2000, 8000)
    assert [half["params"][name] for name in ("ver", "code", "rate")] == ["1.10", "007", 0.001]
    output = run_cli("measure", file, *arguments, "dtype=bfloat15", "--image", IMAGE).stderr
    assert "Did you mean 'bfloat16'" in output
    assert "Traceback" not in output
