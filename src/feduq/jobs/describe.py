"""One `describe` from start to end."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from feduq.cohort.figures import describe_rows
from feduq.config.settings import DESCRIBE_SETTINGS, Settings
from feduq.data import sources
from feduq.data.relabelling import Sets
from feduq.data.tables.table import Table
from feduq.errors import FeduqError
from feduq.jobs.worker_connection import builder, real_sites, simulated
from feduq.planning.arguments import check_arguments
from feduq.planning.datasets import by_owner, read_datasets
from feduq.progress import log


def describe_all(data: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of describe.json for these data sets, or for the real sites that the keywords name."""
    given = {name: value for name, value in keywords.items() if value is not None}
    if "epsilon" in given:
        raise FeduqError("describe gives exact counts and quartiles, which epsilon does not cover. Leave epsilon out.")
    if unused := given.keys() - {*DESCRIBE_SETTINGS, "federation"}:
        raise FeduqError(f"describe takes no {min(unused)}. Its settings are {', '.join(DESCRIBE_SETTINGS)}.")
    if "target" not in given and (lone := given.keys() & {"event", "positive", "task"}):
        raise FeduqError(f"{min(lone)} is about the outcome. Name that with target.")
    arguments = check_arguments("describe", None, data, given)
    settings = replace(arguments.settings, method="none", model="none")  # as a site's operator reads them
    build = builder(None, settings)
    with real_sites(arguments.federation, "describe", settings, build) as sites:
        figures = describe_rows(sites or simulated(_read(data, settings), build, arguments, settings, None), settings)
    if figures["masked"]:
        log.info("Under masks the table has only totals. For a column for each site, pass --no-secure.")
    return figures


def _read(data: Any, settings: Settings) -> Sets:
    """Return the rows by site. One table is one site, unless a column names several."""
    if settings.target:
        sets = read_datasets(data, None, None, settings).train
    else:
        sets = {name: sources.read_cohort(own, name, settings) for name, own in sources.named(data, "worker").items()}
        sets = by_owner(sets) if settings.worker_column else sets
    if not all(isinstance(own.x, Table) and own.x.cells.given_labels is None for own in sets.values()):
        raise FeduqError("describe needs tables: files or DataFrames, with the outcome as a column that target names.")
    if not any(map(len, sets.values())):
        raise FeduqError("There are no rows to describe.")
    return {name: own for name, own in sets.items() if len(own)}
