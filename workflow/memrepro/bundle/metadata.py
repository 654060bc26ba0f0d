"""The files of a bundle that are generated from its run's manifest."""

import io
import json
from functools import partial

import jinja2
from ruamel.yaml import YAML

from memrepro.analysis.results import list_results
from memrepro.bundle.citation import build_cff, build_zenodo_metadata
from memrepro.common.units import format_seconds
from memrepro.report.content.summaries import format_failure_counts
from memrepro.report.markup import add_note, escape_markdown
from memrepro.schema.config import Citation
from memrepro.schema.data import Method
from memrepro.schema.run import Run


def generate_metadata_files(
    run: Run, citation: Citation, config_name: str, license_names: list[str]
) -> dict[str, bytes]:
    """`citation` must be normalized. `license_names` are the repository's license files."""
    settings = ("device", "scale", "image", "experiments", "claims", "citation")
    dumped = run.manifest.model_dump(mode="json", exclude_defaults=True)
    zenodo = json.dumps(build_zenodo_metadata(citation), indent=2, ensure_ascii=False)
    return {
        config_name: b"# The bundled run's settings. docs/config.md lists every key.\n"
        + _dump_yaml({key: dumped[key] for key in settings}),
        "README.md": _render_readme(run, citation, config_name, license_names).encode(),
        "CITATION.cff": _dump_yaml(build_cff(citation)),
        ".zenodo.json": f"{zenodo}\n".encode(),
    }


def _render_readme(run: Run, citation: Citation, config_name: str, license_names: list[str]) -> str:
    manifest, records = run.manifest, [record for _, record in run.results if record]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("memrepro.bundle"),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: escape_markdown(str(value)),
    )
    return environment.get_template("README.md").render(
        manifest=manifest,
        config_name=config_name,
        citation=citation,
        license_names=license_names,
        format_counts=partial(_format_counts, run),
        weights={
            (model.name, model.revision, file): sha256
            for record in records
            for model in record.models
            for file, sha256 in model.files.items()
        },
        secrets=sorted({name for item in manifest.experiments.values() for name in item.secrets}),
        time=format_seconds(sum(record.wall_seconds for record in records)),
    )


def _format_counts(run: Run, experiment: str, method: Method) -> str:
    """As in `6 (besides 6 skipped)`. Running out of GPU memory is a result, so it is counted."""
    results = [
        result
        for result in list_results(run)
        if (result.entry.experiment, result.entry.method) == (experiment, method)
    ]
    missing = format_failure_counts(result for result in results if not result.has_result)
    count = sum(result.has_result for result in results)
    return add_note(str(count), missing and f"besides {missing}")


def _dump_yaml(data: object) -> bytes:
    writer, stream = YAML(typ="safe", pure=True), io.BytesIO()
    writer.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    writer.default_flow_style = None
    writer.dump(data, stream)
    return stream.getvalue()
