"""Agreeing on a schema from what is public alone: a declaration, and the number and form of the workers' rows."""

from dataclasses import replace

from feduq.config.settings import DataSettings
from feduq.data.labels import shared_order
from feduq.data.limits import check_limit
from feduq.data.tables.column_names import key
from feduq.errors import FeduqError
from feduq.federation.protocol import MeasureRequest, Workers
from feduq.preprocessing.schema_inference import DataSummary, Replies, shared_form
from feduq.schema.schema import Schema
from feduq.schema.schema_file import Declaration


def public_schema(
    workers: Workers, settings: DataSettings, standardise: bool, given: Schema | Declaration | None
) -> DataSummary:
    open_target = given is None or (isinstance(given, Declaration) and not given.has_target)
    classes = open_target and settings.task != "regression" and not settings.positive
    outlines = dict(workers.measure(MeasureRequest("outline", {"classes": classes})))
    schema = given if isinstance(given, Schema) else _made(outlines, settings, standardise, given)
    if settings.task and schema.regression != (settings.task == "regression"):
        raise FeduqError(
            f"task is {settings.task}, but the schema declares {'a range' if schema.regression else 'classes'}."
        )
    unused = {key(name) for name in (settings.target, settings.group, settings.worker_column, *settings.ignore) if name}
    if clash := [feature.name for feature in schema.features if key(feature.name) in unused]:
        raise FeduqError(
            f'"{clash[0]}" is the target, a group, a worker or ignored. Take it out of the schema\'s columns.'
        )
    return DataSummary(schema, {name: outline["rows"] for name, outline in outlines.items()}, {}, 0, {})


def _made(outlines: Replies, settings: DataSettings, standardise: bool, declared: Declaration | None) -> Schema:
    schema = shared_form(outlines, settings)
    if declared is not None:
        schema = declared.schema(schema, standardise)
    if declared is None or not declared.has_target:
        classes = shared_order(label for outline in outlines.values() for label in outline["labels"])
        classes = (0, 1) if settings.positive and schema.kind != "table" else classes
        if len(classes) < 2:
            what = "a table's columns and classes" if schema.kind == "table" else "the target's range or classes"
            raise FeduqError(
                f"With epsilon, {what} cannot be learnt from the rows. Declare them public with --schema FILE.toml: "
                "see docs/privacy.md."
            )
        check_limit("classes", len(classes), "The target", "For a quantity, declare its range with --schema.")
        schema = replace(schema, classes=classes)
    if standardise and schema.kind in ("float", "integer"):
        return replace(schema, kind="float", dtype="float32", mean=schema.mean or (0.0,), std=schema.std or (1.0,))
    return schema
