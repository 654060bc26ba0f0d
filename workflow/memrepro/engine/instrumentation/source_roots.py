"""Makes the repository's own packages importable in a scenario, without installing them."""

import sys
import sysconfig
from pathlib import Path

from memrepro.common.repository import list_source_roots
from memrepro.engine.instrumentation.user_code import PROJECT_ROOT
from memrepro.host.bootstrap import IMAGE_LABEL_PATH

# Computed in the worker, so that the search is not traced as an input of each scenario.
SOURCE_ROOTS = list_source_roots(PROJECT_ROOT)
IS_IN_IMAGE = Path(IMAGE_LABEL_PATH).exists()
_SITE_PACKAGES = sysconfig.get_path("purelib")


def add_source_roots() -> None:
    """Append `SOURCE_ROOTS` to `sys.path`, so that they shadow nothing that the user installed.

    The exception is a directory such as `src` in an image: a fork of a library must replace the
    image's copy, as installing it would.
    """
    for root in SOURCE_ROOTS:
        if str(root) not in sys.path:
            has_priority = IS_IN_IMAGE and root != PROJECT_ROOT and _SITE_PACKAGES in sys.path
            index = sys.path.index(_SITE_PACKAGES) if has_priority else len(sys.path)
            sys.path.insert(index, str(root))
