"""A scenario is measured again if and only if something that it depends on changed."""

import os
import random
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
from support import IMAGE, IS_EXHAUSTIVE, SUMMARY_CSV, Project, run_cli, wait_until, write_file

BLOCKS = {"block/a=1", "block/a=2"}
ALL = BLOCKS | {"reader/default"}
CHECK_FUNCTION = """
def check_size(size):
    'Reject a `size` that is too small.'
    if size < 1234:  # too small
        raise UserError(f"{size} is too small.")
"""


def build_experiments(**block):
    return {
        "block": {"workload": "w/block.py", "params": {"a": [1, 2], "b": 0}} | block,
        "reader": {"workload": "w/reader.py"},
    }


@pytest.fixture(scope="module")
def first_run(shared_project):
    shared_project.configure(build_experiments())
    assert shared_project.run().counts == (3, 0)
    assert shared_project.read_peaks() == {
        "block/a=1": 1000,
        "block/a=2": 2000,
        "reader/default": 500,
    }
    return shared_project.root


@pytest.fixture
def finished(first_run, tmp_path):
    return Project(shutil.copytree(first_run, tmp_path / first_run.name, symlinks=True))


def edit_file(path, old, new):
    """Change a file but not its size, and set an older mtime."""
    before = path.stat()
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, (before.st_atime, before.st_mtime - 1000))


@contextmanager
def replace_text(path, old, new):
    original = path.read_text()
    assert old in original
    path.write_text(original.replace(old, new))
    yield
    path.write_text(original)


def test_parameters(finished):
    reader = finished.results / "figures/reader.png"
    mtime_ns = reader.stat().st_mtime_ns
    finished.configure(build_experiments(params={"a": [1, 2, 3], "b": 0}))
    assert "would measure block/a=3\nwould measure 1 in all" in finished.run("-n").output
    assert finished.run().measured_labels == {"block/a=3"}
    assert reader.stat().st_mtime_ns == mtime_ns

    for a, b in [(1, 2), (2, 1)]:
        finished.configure(build_experiments(params={"a": a, "b": b}))
        assert finished.run(SUMMARY_CSV).counts == (1, 1)
        assert finished.read_peaks() == {
            "block/default": 1000 * (a + 10 * b),
            "reader/default": 500,
        }

    finished.configure({"block": build_experiments()["block"]})
    assert finished.run().counts == (0, 2)
    assert set(finished.read_records()) == BLOCKS
    assert "reader" not in (finished.results / "summary.csv").read_text()
    assert not reader.exists()


def test_sources_and_data(finished):
    sizes = finished.root / "w/sizes.py"
    unchecked = ["--invalidation-mode", "unchecked-hash"]  # Python never revalidates this bytecode
    subprocess.run([sys.executable, "-m", "compileall", *unchecked, sizes], check=True)
    edit_file(sizes, "1000", "3000")
    assert finished.run("measure").measured_labels == BLOCKS
    assert finished.read_peaks()["block/a=2"] == 6000
    edit_file(sizes, "3000", "1000")
    edit_file(finished.root / "w/extra.txt", "0", "7")
    assert finished.run("measure").measured_labels == {"reader/default"}
    assert finished.read_peaks() == {"block/a=1": 1000, "block/a=2": 2000, "reader/default": 507}
    edit_file(finished.root / "w/reader.py", "500", "600")
    assert finished.run(SUMMARY_CSV).measured_labels == {"reader/default"}
    assert ",607," in (finished.results / "summary.csv").read_text()
    edit_file(finished.root / "w/reader.py", "600", "700")
    assert finished.run("results/small-cpu/figures/reader.pdf").measured_labels == {
        "reader/default"
    }
    assert finished.run("measure").counts == (0, 3)


def test_an_edit_during_a_run_never_mixes_two_versions_in_a_report(project):
    write_file(
        project.root / "w/waits.py",
        """
        import os, time, numpy as np, sizes
        def setup(n: int):
            if n == 2:
                open(".memrepro/started", "w").close()
                while not os.path.exists(".memrepro/edited"):
                    time.sleep(0.02)
            return lambda: np.empty(n * sizes.UNIT, dtype=np.uint8)
        """,
    )
    experiment = {"workload": "w/waits.py", "params": {"n": [1, 2, 3]}}
    project.configure({"waits": experiment}, writable=".memrepro")
    process = project.start()
    wait_until((project.root / ".memrepro/started").exists)
    edit_file(project.root / "w/sizes.py", "1000", "2000")
    (project.root / ".memrepro/edited").touch()
    assert "w/sizes.py changed during the run" in process.communicate()[0]
    assert not [*project.results.glob("*.html"), *project.results.glob("figures/*")]
    assert project.run("measure").counts == (2, 1)
    assert project.read_peaks() == {f"waits/n={n}": 2000 * n for n in (1, 2, 3)}


def count_pending(project, *arguments, **options):
    output = project.run("-n", *arguments, **options).output
    return int(output.partition(" in all")[0].rpartition(" ")[2])


def test_locks_threads_and_allocator_settings(finished):
    assert finished.run("measure", "--config", "threads=2").counts == (3, 0)
    assert finished.read_records()["block/a=1"]["environment"]["threads"] == 2
    assert count_pending(finished, "--config", "env={MALLOC_ARENA_MAX: 1}") == 3
    assert count_pending(finished, env={"MALLOC_ARENA_MAX": "1"}) == 0
    if IMAGE != "none":
        with replace_text(finished.root / f"envs/{IMAGE}.lock", "torch==", "torch==1"):
            assert count_pending(finished) == 3
    assert finished.run("measure").counts == (0, 3)


def test_rewording_keeps_the_records_and_a_change_of_logic_does_not(finished):
    module = finished.root / "workflow/memrepro/engine/backends/cpu/cpu_tracer.py"
    with module.open("a") as source:
        source.write(CHECK_FUNCTION)
    assert finished.run("measure").counts == (3, 0)
    with replace_text(module, "too small", "below the minimum"):
        assert count_pending(finished) == 0
        # The job compares its own digest of the code with the plan's.
        assert finished.run("measure", "--config", "fresh=reader").measured_labels == {
            "reader/default"
        }
    with replace_text(module, "size < 1234", "size <= 1234"):
        assert count_pending(finished) == 3


@pytest.mark.skipif(os.geteuid() != 0, reason="simulating another CPU needs root, for a mount")
def test_another_device(finished, tmp_path):
    cpuinfo = write_file(tmp_path / "cpuinfo", "cpu family: 1\nmodel: 2\nmodel name: Another CPU\n")
    mounted = f'mount --bind {cpuinfo} /proc/cpuinfo && exec "$@"'
    assert count_pending(Project(finished.root, ("unshare", "-m", "sh", "-c", mounted, "-"))) == 3


def test_missing_and_corrupt_records(finished):
    before = finished.read_exact_fields()
    (finished.results / "scenarios/block/a=1.json").unlink()
    edit_file(
        finished.results / "scenarios/block/a=2.json", '"peak_bytes":2000', '"peak_bytes":2001'
    )
    write_file(finished.results / "scenarios/block/orphan.json", "{}")
    (finished.results / "figures/block.pdf").write_bytes(b"")
    assert finished.run().counts == (0, 3)
    assert finished.read_exact_fields() == before
    assert (finished.results / "figures/block.pdf").read_bytes().startswith(b"%PDF")
    [stored] = [
        path
        for path in finished.root.glob(".memrepro/store/*/*")
        if "w/reader.py" in path.read_text()
    ]
    edit_file(stored, '"peak_bytes":500', '"peak_bytes":501')
    assert finished.run("measure").measured_labels == {"reader/default"}
    assert finished.read_exact_fields() == before


def test_irrelevant_changes_keep_the_records(finished, tmp_path):
    for path in finished.root.rglob("*"):
        if not path.is_symlink():
            path.touch()
    shutil.rmtree(finished.root / ".snakemake")
    shutil.rmtree(finished.root / ".memrepro/images", ignore_errors=True)
    moved = Project(finished.root.rename(tmp_path / "elsewhere"))
    assert moved.run().counts == (0, 3)

    reordered = dict(reversed(build_experiments(params={"b": 0, "note": "", "a": [2, 1]}).items()))
    reordered["block"]["title"] = "A new label"
    quantity = {"experiment": "reader"}
    claim = {"text": "Half a kB", "source": "us", "quantity": quantity, "tolerance": 0}
    moved.configure(reordered, claims={"half": claim | {"expected": "0.5 kB"}})
    with (moved.root / "config.yaml").open("a") as config:
        config.write("# a comment\n")
    assert moved.run().counts == (0, 3)
    assert "A new label" in (moved.results / "report.html").read_text()
    assert ",reproduced" in (moved.results / "claims.csv").read_text()

    with (moved.root / "workflow/memrepro/report/__init__.py").open("a") as plotting:
        plotting.write("# changed\n")
    result = moved.run()
    assert (result.counts, "rule report" in result.output) == ((0, 3), True)
    assert "Nothing to be done" in moved.run().output


@pytest.mark.skipif(IMAGE == "none", reason="not testing in an image")
def test_idle_run_does_not_rebuild_a_deleted_image(finished, tmp_path):
    from memrepro.provision.apptainer import ensure_apptainer

    path = f"{ensure_apptainer(finished.root).parent}:{os.environ['PATH']}"
    assert finished.run(env={"XDG_CACHE_HOME": str(tmp_path / "empty"), "PATH": path}).counts == (
        0,
        3,
    )
    assert not (tmp_path / "empty/memrepro/images").exists()


def test_fresh_setting_and_clean_command(finished, tmp_path):
    for name, labels in [("block/a=2", {"block/a=2"}), ("block", BLOCKS), ("all", ALL)]:
        assert finished.run("measure", "--config", f"fresh={name}").measured_labels == labels
    assert "Did you mean 'block'" in finished.run("--config", "fresh=blok", ok=False).output
    finished.configure({"block": build_experiments()["block"]})
    finished.run(SUMMARY_CSV)
    env = {"PYTHONPATH": str(finished.root / "workflow"), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    assert "Removed 1 old records" in run_cli("clean", cwd=finished.root, env=env).stdout
    assert finished.run("measure").counts == (0, 2)


def test_random_edits_match_a_run_from_scratch(project, tmp_path):
    rng, state = random.Random(5), {"a": [1], "b": 0, "UNIT": 1000, "extra": 0}
    choices = {"a": [[1], [2, 1], [3, 2]], "b": [0, 1], "UNIT": [1000, 2000], "extra": [0, 4, 9]}
    for iteration in range(6 if IS_EXHAUSTIVE else 4):
        for name in rng.sample(sorted(choices), 2):
            state[name] = rng.choice(choices[name])
        write_file(project.root / "w/sizes.py", f"UNIT = {state['UNIT']}\n")
        write_file(project.root / "w/extra.txt", str(state["extra"]))
        for file in project.root.glob("w/*"):
            os.utime(file, (0, 0))
        project.configure(build_experiments(params={"a": state["a"], "b": state["b"]}))
        for record_path in rng.sample(
            sorted(project.root.glob(".memrepro/store/*/*")), iteration % 2
        ):
            record_path.write_text("{")
        project.run(SUMMARY_CSV)
        blocks = {f"block/a={a}": (a + 10 * state["b"]) * state["UNIT"] for a in state["a"]}
        assert project.read_peaks() == blocks | {"reader/default": 500 + state["extra"]}
    ignore = shutil.ignore_patterns(".memrepro", ".snakemake", "results")
    clean_project = Project(shutil.copytree(project.root, tmp_path / "clean", ignore=ignore))
    assert clean_project.run("measure").counts[1] == 0
    assert clean_project.read_exact_fields() == project.read_exact_fields()
