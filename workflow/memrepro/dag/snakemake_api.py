"""The only module that uses Snakemake's internals. `envs/host.in` pins the tested versions."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from snakemake import cli
from snakemake.io import ancient
from snakemake.settings import types as settings_types

from memrepro.common.files import PROJECT_DIRECTORY, find_config_file, hash_json
from memrepro.config.launch_commands import parse_workload
from memrepro.config.loader import load_config, read_yaml
from memrepro.engine.compat.patches import replace_attribute
from memrepro.schema.config import Config

mark_ancient = ancient


def run_snakemake(arguments: list[str]) -> None:
    # Snakemake reads each --configfile before the Snakefile can, and only as UTF-8.
    with replace_attribute(settings_types, "load_configfile", read_yaml):
        cli.main(arguments)


class Invocation:
    """The settings and the DAG of the running Snakemake `workflow`."""

    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow
        self.is_main: bool = workflow.is_main_process
        """False in the Snakemake process that runs one job on a cluster node."""
        # The executor is chosen after parsing, but only a cluster needs a limit on jobs.
        self.submits_jobs = bool(workflow.resource_settings.nodes) or not self.is_main

    def load_config(self, module_config: dict[str, Any]) -> Config:
        """Parse the files again, since Snakemake reads `1e-3` as a string and `off` as false."""
        settings = self._workflow.config_settings
        if Path(self._workflow.main_snakefile).resolve().parent == PROJECT_DIRECTORY:
            return load_config(settings.configfiles or [find_config_file(Path())], settings.config)
        # As a module, `module_config` overrides the project's, or replaces it with experiments.
        if "experiments" in module_config:
            return load_config([], module_config)
        config = load_config([find_config_file(PROJECT_DIRECTORY)], module_config)
        for name, experiment in config.experiments.items():
            if parse_workload(experiment.workload).launcher:
                continue  # a launch command runs in the working directory
            workload = str(PROJECT_DIRECTORY / experiment.workload)
            config.experiments[name] = experiment.model_copy(update={"workload": workload})
        return config

    # The remaining members are valid only once Snakemake builds the DAG.

    @property
    def core_count(self) -> int:
        return int(self._workflow.resource_settings.cores or 1)

    @property
    def is_dry_run(self) -> bool:
        return bool(self._workflow.dryrun)

    @property
    def executes_jobs(self) -> bool:
        return bool(self._workflow.executor_plugin) and not self.is_dry_run

    @property
    def is_on_cluster(self) -> bool:
        return bool(self._workflow.non_local_exec if self.executes_jobs else self.submits_jobs)

    def hash_node_settings(self) -> str:
        """Hash the settings that select a cluster's nodes, such as the partition."""
        settings = self._workflow.resource_settings
        by_rule = {"": settings._parsed_default_resources, **settings._parsed_overwrite_resources}
        return hash_json({rule: sorted(resources.args) for rule, resources in by_rule.items()})[:16]

    def get_forced_files(self, shorthand_inputs: list[list[str]]) -> set[str]:
        """Return the files forced by -f, -F and -R. Forcing a shorthand rule forces its inputs."""
        dag = self._workflow.dag
        files = set(map(str, dag.forcefiles))
        for rule in dag.forcerules:
            inputs = [str(file) for file in rule.input]
            files.update(map(str, rule.output or (inputs if inputs in shorthand_inputs else ())))
        return files

    def force_files(self, files: Iterable[str]) -> None:
        """Force the jobs that write `files`, as -f does."""
        self._workflow.dag.forcefiles.update(files)

    def get_dag_outputs(self) -> set[str]:
        return {str(file) for job in self._workflow.dag.jobs for file in job.output}

    def has_succeeded(self) -> bool:
        return not any(self._workflow.dag.needrun_jobs())
