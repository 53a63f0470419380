"""The command `feduq monitor`. It imports the library when it runs, so that --help is quick."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

from feduq.atomic_write import check_folder
from feduq.cli.commands import Device, MovedBackbone, Overwrite, OwnModel, ReadingFlags, Saved
from feduq.cli.flags import basic, merged

DRIFT = 3  # the exit status


def monitor(
    saved: Saved,
    source: Annotated[str, basic("The new rows, which need no labels.", name="SRC")],
    /,
    *,
    out: Annotated[Path, basic("The folder for report.html and monitor.json.")],
    by: Annotated[
        str | None, basic("A column whose values, periods or ranges (AGE:65:80) are also judged apart.")
    ] = None,
    model: OwnModel = None,
    backbone: MovedBackbone = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    settings: ReadingFlags = None,
) -> int:
    """Say whether new rows have drifted from the model's own, write a report, and exit with 3 if they have."""
    check_folder(out, overwrite, "results.json", "model.json")
    from feduq.inference.model_files import load_model
    from feduq.monitoring.findings import drift_findings, headline, subject
    from feduq.monitoring.monitor import monitor_rows
    from feduq.monitoring.report import write_drift_report

    trained = load_model(saved, model, device, {}, backbone=backbone)
    result = monitor_rows(trained, source, by, trained.reading(merged(None, settings)))
    write_drift_report(out, overwrite, result)
    findings = (f"{finding.topic}: {finding.text}" for finding in drift_findings(result))
    lines = [headline(result), subject(result), "", *findings]
    with suppress(BrokenPipeError):  # the exit status must tell of drift even if nobody reads this
        for line in (*lines, "", f"Report: {out / 'report.html'}"):
            print("".join(letter if letter.isprintable() else " " for letter in line))
    return DRIFT if result["drift"] else 0
