"""A bundle's CITATION.cff and Zenodo metadata, from the config's free-form `citation`."""

import re

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression

from memrepro.provision.cache import log_status
from memrepro.schema.config import Citation

CFF_LICENSES = """0BSD AGPL-3.0 AGPL-3.0-only AGPL-3.0-or-later Apache-2.0 Artistic-2.0 BSD-2-Clause
    BSD-3-Clause BSD-3-Clause-Clear BSL-1.0 CC-BY-4.0 CC-BY-NC-4.0 CC-BY-NC-ND-4.0 CC-BY-NC-SA-4.0
    CC-BY-ND-4.0 CC-BY-SA-4.0 CC0-1.0 EPL-2.0 EUPL-1.2 GPL-2.0 GPL-2.0-only GPL-2.0-or-later GPL-3.0
    GPL-3.0-only GPL-3.0-or-later ISC LGPL-2.1 LGPL-2.1-only LGPL-2.1-or-later LGPL-3.0
    LGPL-3.0-only LGPL-3.0-or-later MIT MIT-0 MPL-2.0 NCSA Unlicense Zlib""".split()
"""Common SPDX identifiers. CFF 1.2.0 rejects newer ones, so any other is given as a URL."""


def normalize_citation(citation: Citation, default_license: object) -> Citation:
    """Remove blank and repeated values, and convert the license to its SPDX identifier or None."""
    defaults = Citation()
    names = (" ".join(author.split()).strip(", ") for author in citation.authors)
    authors = dict.fromkeys(re.sub(" ?, ?", ", ", name) for name in names if name)
    license_name, identifier = citation.license or default_license, None
    if isinstance(license_name, str) and not (identifier := _find_spdx_identifier(license_name)):
        log_status(f"CITATION.cff omits the license {license_name!r}: it is no SPDX identifier.")
    return Citation(
        title=citation.title.strip() or defaults.title,
        authors=list(authors) or defaults.authors,
        license=identifier,
    )


def _find_spdx_identifier(name: str) -> str | None:
    if identifier := {_make_license_key(x): x for x in CFF_LICENSES}.get(_make_license_key(name)):
        return identifier
    try:
        identifier = canonicalize_license_expression(name)
    except InvalidLicenseExpression:
        return None
    return None if " " in identifier or identifier.startswith("LicenseRef-") else identifier


def _make_license_key(name: str) -> str:
    """The key is equal for spellings such as `Apache License, Version 2` and `Apache-2.0`."""
    return re.sub(r"\b(the|gnu|licen[sc]e|version)\b|v(?=\d)|\.0\b|[\s,_-]", "", name.lower())


def build_cff(citation: Citation) -> dict[str, object]:
    """`citation` must be normalized."""
    cff: dict[str, object] = {
        "cff-version": "1.2.0",
        "message": "If you use this artifact, please cite it as below.",
        "type": "software",
        "title": citation.title,
        "authors": [_parse_author(author) for author in citation.authors],
    }
    if citation.license in CFF_LICENSES:
        cff["license"] = citation.license
    elif citation.license:
        cff["license-url"] = f"https://spdx.org/licenses/{citation.license}.html"
    return cff


def build_zenodo_metadata(citation: Citation) -> dict[str, object]:
    """`citation` must be normalized."""
    return {
        "upload_type": "software",
        "access_right": "open",
        "title": citation.title,
        "description": "Workflow, pinned environment and results. Unpack it and run ./reproduce.",
        "creators": [{"name": author} for author in citation.authors],
        **({"license": citation.license.lower()} if citation.license else {}),
    }


def _parse_author(author: str) -> dict[str, str]:
    """`Family, Given` is a person. Any other name is kept whole, since splitting it is a guess."""
    family, comma, given = author.partition(", ")
    return {"family-names": family, "given-names": given} if comma else {"name": author}
