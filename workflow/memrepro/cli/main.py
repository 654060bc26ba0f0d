"""The `memrepro` command. Each subcommand imports what it needs, so that all of them start fast."""

import sys
import traceback
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from memrepro import __version__
from memrepro.common.files import PROJECT_DIRECTORY
from memrepro.errors import UserError

if TYPE_CHECKING:
    from memrepro.formatting.outcome_text import OutputLine
    from memrepro.runner.client import CommandName
    from memrepro.schema.scenario import Outcome, Scenario

EXIT_OK, EXIT_FINDING, EXIT_ERROR = 0, 1, 2
EXISTING_PATH = click.Path(exists=True, path_type=Path)
ANY_PATH = click.Path(path_type=Path)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def cli() -> None:
    """Exact memory measurements of neural-network training.

    Exit status: 0 done; 1 a finding (a leak, out of memory, a timeout, a budget that may be
    exceeded, a regression, a damaged bundle); 2 an error.
    """


class _WorkloadCommand(click.Command):
    """Resolves FILE, `-m` or the launch command after `--` into the callback's `file`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--" in args:
            args, ctx.meta["args"] = args[: args.index("--")], args[args.index("--") + 1 :]
        from memrepro.cli.arguments import split_workload

        remaining = super().parse_args(ctx, args)
        ctx.params["file"], ctx.params["params"], ctx.meta["args"] = split_workload(
            ctx.params["params"], ctx.params.pop("module"), ctx.meta.get("args")
        )
        return remaining


def _run_workload(
    command: "CommandName",
    file: str,
    params: tuple[str, ...],
    as_json: bool,
    cores: int | None,
    budget: str | None,
    largest: str | None = None,
    snapshot: Path | None = None,
    **flags: Any,
) -> int:
    from memrepro.cli.arguments import parse_budget, parse_grid_and_options
    from memrepro.config.gpu_catalog import parse_gpu_names
    from memrepro.formatting.fit_text import format_gpu_table
    from memrepro.formatting.outcome_text import format_outcome
    from memrepro.formatting.verdict_text import format_budget_result, format_search_result
    from memrepro.runner.client import run_sweep
    from memrepro.runner.findings import decide_budget, has_finding, is_refused_prediction
    from memrepro.runner.largest import decide_trial

    args = click.get_current_context().meta.get("args")
    grid, options = parse_grid_and_options(file, params, flags)
    budget_bytes = None if budget is None else parse_budget(budget)
    exit_code = EXIT_OK
    # A table has no column for the result of a search, a budget or a leak test.
    is_tabular = command == "predict" and not (as_json or largest or budget)
    row_count = len(parse_gpu_names(options["gpu"])) if is_tabular and "gpu" in options else 1
    table_rows: list[tuple[Scenario, Outcome]] = []
    results = run_sweep(command, file, grid, options, largest, args, cores, snapshot)
    for scenario, outcome in results:
        record, search_result = outcome.record, None
        if record and largest:
            search_result = format_search_result(record, largest, decide_trial(record))
        if row_count == 1:
            _print_lines(format_outcome(scenario, outcome, as_json, search_result))
        elif len(table_rows := [*table_rows, (scenario, outcome)]) == row_count:
            _print_lines(format_gpu_table(table_rows))
            table_rows = []
        if record and budget_bytes is not None:
            text = format_budget_result(record, budget_bytes, decide_budget(record, budget_bytes))
            click.secho(f"  {text}", bold=True, err=as_json)
        if record is None or is_refused_prediction(record):
            exit_code = EXIT_ERROR
        elif has_finding(record, bool(largest), budget_bytes):
            exit_code = max(exit_code, EXIT_FINDING)
    return exit_code


def _print_lines(lines: Iterable["OutputLine"]) -> None:
    for text, is_bold, is_stderr in lines:
        click.echo(click.style(text, bold=True) if is_bold else text, err=is_stderr)


def _create_option(flag: str, help_text: str, **attributes: Any) -> click.Option:
    return click.Option([flag], help=help_text, **attributes)


_SHARED_PARAMETERS = (
    click.Argument(["params"], nargs=-1, metavar="[FILE] [NAME=VALUE[,VALUE...]]... [-- ARGS]"),
    click.Option(["-m", "--module"], help="A module to run, instead of FILE.", metavar="NAME"),
    click.Option(["--json", "as_json"], is_flag=True, help="Print one record per line."),
    _create_option("--image", "An image of the project, or none for this Python."),
    _create_option("--steps", "Steps that the peak covers.  [default: 3 to 128, by their work]"),
    _create_option("--whole-script", "Run a script to its end.", is_flag=True, default=None),
    _create_option(
        "--skip-steps/--no-skip-steps", "Skip repeated steps in a GPU's prediction.", default=None
    ),
    _create_option("--ranks", "Processes that train together, as with torchrun.", metavar="N"),
    _create_option("--budget", "Exit with 1 if the peak may exceed SIZE.", metavar="SIZE"),
    _create_option("--threads", "CPU threads.  [default: 1]"),
    _create_option(
        "--cores", "Maximum cores for a sweep.  [default: all]", type=click.IntRange(1), metavar="N"
    ),
    _create_option("--seed", "Seed of the random number generators.  [default: 0]"),
    _create_option("--memory-limit", "Host memory, such as 4GiB.  [default: 3/4 of the machine's]"),
    _create_option("--timeout", "Seconds for each scenario.  [default: 3600]"),
    _create_option(
        "--writable",
        "Keep a measurement's writes to PATH. Other writes never reach your files.",
        multiple=True,
        metavar="PATH",
    ),
    _create_option("--env", "NAME=VALUE, such as an allocator setting.", multiple=True),
    _create_option(
        "--apply",
        "Make these changes at run time, as in checkpointing,micro_batches=4.",
        multiple=True,
        metavar="NAME,NAME",
    ),
)
_DEVICE_OPTION = _create_option("--device", "auto, cpu or cuda.  [default: auto]")
_LARGEST_OPTION = _create_option(
    "--largest", "Find the largest integer value of PARAMETER that fits.", metavar="PARAMETER"
)
_GPU_MEMORY_OPTION = _create_option(
    "--gpu-memory", "Its memory available to torch, such as 20GiB.", metavar="SIZE"
)
_SNAPSHOT_OPTION = _create_option(
    "--snapshot",
    "Write the allocator's history for PyTorch's memory viewer.",
    type=ANY_PATH,
    metavar="FILE.pickle",
)
_VIRTUAL_GPU_OPTIONS = (
    _create_option(
        "--gpu", "Predict for these GPUs: h100, t4,l4 or all.", multiple=True, metavar="NAME"
    ),
    _GPU_MEMORY_OPTION,
)


def _add_workload_command(name: "CommandName", summary: str, *options: click.Option) -> None:
    help_text = (
        f"{summary}\n\nFILE defines setup(), which returns the step, or is a training script. "
        "NAME=A,B,C sweeps. A script's own arguments follow --, where {NAME} stands for a value. "
        "Without FILE, ARGS is a launch command: python, torchrun or accelerate launch."
    )
    callback, params = partial(_run_workload, name), [*_SHARED_PARAMETERS, *options]
    cli.add_command(_WorkloadCommand(name, callback=callback, params=params, help=help_text))


_add_workload_command(
    "measure",
    "Measure a workload's peak, its categories, and the step time.",
    _DEVICE_OPTION,
    _LARGEST_OPTION,
    _SNAPSHOT_OPTION,
    _create_option("--repeats", "Maximum number of timed steps.  [default: 5]"),
)
_add_workload_command(
    "predict",
    "Predict a workload's peak on a virtual GPU, or on the CPU from shapes alone.",
    *_VIRTUAL_GPU_OPTIONS,
    _LARGEST_OPTION,
    _SNAPSHOT_OPTION,
)
_add_workload_command(
    "leak",
    "Test a workload for a leak.",
    _DEVICE_OPTION,
    *_VIRTUAL_GPU_OPTIONS,
    _create_option("--leak-steps", "Steps before the first check.  [default: 300, 1200 if cheap]"),
    _create_option("--max-leak-steps", "Maximum steps.  [default: 1200 to 9600, by their work]"),
)


def _run_fit(file: str, params: tuple[str, ...], as_json: bool, **flags: Any) -> int:
    from memrepro.advisor.search import fit_workload
    from memrepro.cli.arguments import parse_grid_and_options
    from memrepro.formatting.fit_text import format_fit_result
    from memrepro.runner.findings import is_refused_prediction

    grid, options = parse_grid_and_options(file, params, flags)
    args, exit_code = click.get_current_context().meta.get("args"), EXIT_OK
    for scenario, result in fit_workload(file, grid, options, args):
        for record in result.records if as_json else ():
            click.echo(record.model_dump_json())
        _print_lines(
            line._replace(is_stderr=as_json) for line in format_fit_result(scenario, result)
        )
        if (baseline := result.trials[0].record) and is_refused_prediction(baseline):
            exit_code = EXIT_ERROR
        elif not result.fits:
            exit_code = max(exit_code, EXIT_FINDING)
    return exit_code


_NOT_FOR_FIT = ("apply", "budget", "cores", "snapshot", "writable")
cli.add_command(
    _WorkloadCommand(
        "fit",
        callback=_run_fit,
        params=[
            *(parameter for parameter in _SHARED_PARAMETERS if parameter.name not in _NOT_FOR_FIT),
            _create_option("--gpu", "The GPU to fit, such as t4.", multiple=True, metavar="NAME"),
            _GPU_MEMORY_OPTION,
        ],
        help="Find the least costly changes that make a workload fit a GPU, and print their lines."
        "\n\nIt takes a workload as predict does, and edits no file.",
    )
)


@cli.command("compare")
@click.argument("a", type=EXISTING_PATH)
@click.argument("b", type=EXISTING_PATH)
@click.option("--tolerance", help="A fraction such as 5%, or a size.  [default: 1024 bytes + 0.1%]")
def compare_runs(a: Path, b: Path, tolerance: str | None) -> int:
    """Compare B with the earlier A: two runs or bundles, or two files that --json printed."""
    from memrepro.analysis import compare
    from memrepro.bundle.verify import open_run
    from memrepro.report.content.comparison import render_comparison

    parsed_tolerance = None if tolerance is None else compare.parse_tolerance(tolerance)
    comparison = compare.compare_runs(open_run(a), open_run(b), parsed_tolerance)
    click.echo(render_comparison(comparison))
    return EXIT_FINDING if comparison.has_regression else EXIT_OK


@cli.command("verify")
@click.argument("bundle", type=EXISTING_PATH)
def check_bundle(bundle: Path) -> int:
    """Check a bundle, packed or unpacked."""
    from memrepro.bundle.verify import verify_bundle

    problems = verify_bundle(bundle)
    click.echo("\n".join(problems) or f"{bundle} is intact.")
    return EXIT_FINDING if problems else EXIT_OK


@cli.command("init")
@click.argument("directory", type=ANY_PATH)
@click.option("--minimal", is_flag=True, help="One small example instead of the experiments.")
def init_project(directory: Path, minimal: bool) -> None:
    """Create a project in DIRECTORY."""
    from memrepro.bundle.init import create_project

    config_name = create_project(directory, minimal)
    click.echo(f"Wrote {directory.resolve() / config_name}. Run ./reproduce in that directory.")


@cli.command("report")
@click.argument("run", type=EXISTING_PATH)
def build_report(run: Path) -> None:
    """Rebuild a run's figures, tables and page from its records."""
    from memrepro.runner.client import rebuild_report

    rebuild_report(run)


class _ProjectCommand(click.Command):
    """A command that needs the project as its working directory."""

    def invoke(self, ctx: click.Context) -> Any:
        if Path.cwd() != PROJECT_DIRECTORY:
            raise UserError(f"run this as ./reproduce {self.name}, in a project.")
        return super().invoke(ctx)


@cli.command("bundle", cls=_ProjectCommand)
@click.argument("run", type=EXISTING_PATH, required=False)
@click.option("-o", "--output", type=ANY_PATH, help="[default: results/<run>.zip]")
@click.option("--with-image", is_flag=True, help="Also pack the image, which is several GB.")
def bundle_run(run: Path | None, output: Path | None, with_image: bool) -> None:
    """Pack a run with everything needed to repeat it."""
    from memrepro.bundle.pack import write_bundle
    from memrepro.cache.state import lock_project
    from memrepro.planning import finished_runs

    with lock_project():
        run = run or finished_runs.find_only_run()
        finished_runs.check_run_is_current(run)
        output = output or Path("results", f"{run.name}.zip")
        write_bundle(PROJECT_DIRECTORY, run, output, with_image)
    click.echo(f"The bundle is {output}.")


@cli.command("lock", cls=_ProjectCommand)
@click.option("--upgrade", is_flag=True, help="Also upgrade the pinned packages.")
@click.option(
    "--from",
    "dependency_files",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    multiple=True,
    help="Add the dependencies in a pyproject.toml or a requirements file to every image.",
)
def write_locks(upgrade: bool, dependency_files: tuple[Path, ...]) -> None:
    """Regenerate the lock files in envs/ from their specs."""
    from memrepro.provision.locks import refresh_locks

    refresh_locks(PROJECT_DIRECTORY, upgrade, dependency_files)


@cli.command("clean", cls=_ProjectCommand)
def clean_project() -> None:
    """Delete this project's old records, and the images that no project uses."""
    from memrepro.planning.finished_runs import prune_store
    from memrepro.provision.image import prune_images

    record_count, images = prune_store(), prune_images(PROJECT_DIRECTORY)
    click.echo(f"Removed {record_count} old records and {len(images)} old images.")


def main() -> None:
    try:
        sys.exit(cli(standalone_mode=False))
    except click.ClickException as error:
        error.show()
        if isinstance(error, click.NoSuchOption):
            click.echo("A workload's own parameters are given as name=value.", err=True)
    except click.Abort:
        click.echo("Interrupted.", err=True)
    except (UserError, OSError) as error:
        click.echo(f"error: {error}", err=True)
    except Exception:
        traceback.print_exc()  # uncaught, it would exit with 1, which is EXIT_FINDING
    sys.exit(EXIT_ERROR)
