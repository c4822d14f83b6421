"""`report.html`: a self-contained page that works offline."""

import base64
import hashlib
from importlib.resources import files
from pathlib import Path

from jinja2 import ChainableUndefined, Environment, PackageLoader

from micl.report.gallery import build_gallery
from micl.report.record import RunRecord
from micl.report.tables import build_class_columns, compute_precision_curves
from micl.utils.files import atomic_write


def write_report(path: Path, record: RunRecord) -> None:
    """Renders the report. Sections without data are omitted."""
    environment = Environment(
        loader=PackageLoader("micl.report"),
        autoescape=True,
        undefined=ChainableUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = (files("micl.report") / "templates" / "page.js").read_text(encoding="utf-8")
    page = environment.get_template("page.html").render(
        record=record,
        metrics=record.metrics,
        classes=record.training.classes,
        columns=build_class_columns(record),
        curves=compute_precision_curves(record),
        cards=build_gallery(record),
        script=script,
        # The content security policy allows only the script with this hash.
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with atomic_write(path) as temporary_path:
        # Python decodes a file name that is not UTF-8 to lone surrogates.
        temporary_path.write_text(page, encoding="utf-8", errors="backslashreplace")
