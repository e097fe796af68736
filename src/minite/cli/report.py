"""`minite report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders.")],
    out: Annotated[Path, typer.Option(help="The HTML file to write.")] = Path("report.html"),
) -> None:
    """Write one offline HTML page with the curves, gaps and sample answers of runs."""
    from minite.diagnosis.report import render_report
    from minite.support.atomic import writing

    page = render_report(runs)
    out.parent.mkdir(parents=True, exist_ok=True)
    with writing(out):
        out.write_text(page, encoding="utf-8", errors="replace")
    print(out)
