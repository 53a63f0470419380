"""Building the schema of a private job from public facts alone: a declaration, and the rows' number and format."""

from collections.abc import Mapping
from dataclasses import replace

from feduq.config.settings import Settings
from feduq.data.labels import Label, shared_order
from feduq.data.limits import check_limit
from feduq.data.tables.column_names import key, non_input_keys
from feduq.errors import FeduqError
from feduq.federation.protocol import Workers
from feduq.preprocessing.encoder_choice import as_floats, shared_encoder
from feduq.preprocessing.schema_inference import DataSummary
from feduq.schema.schema import Schema
from feduq.schema.schema_file import Declaration
from feduq.statistics.profiles import InputFormat, PublicFacts
from feduq.tasks.classification import Classification
from feduq.tasks.regression import Regression


def public_schema(
    workers: Workers, settings: Settings, standardise: bool, given: Schema | Declaration | None, real: bool
) -> DataSummary:
    """Return the schema and the row counts, asking the workers for nothing but `PublicFacts`.

    `given` is the schema of a model that is trained further, or the user's declaration. With epsilon, `real` sites
    name no label, since a name has no noise.
    """
    open_target = given is None or (isinstance(given, Declaration) and given.task is None)
    classes = open_target and settings.task in (None, "classification") and not settings.positive
    facts = workers.by_worker(PublicFacts(classes and not (real and settings.epsilon)))
    schema = given if isinstance(given, Schema) else _declared_schema(facts, settings, standardise, given)
    if isinstance(given, Schema) and isinstance(given.task, Regression):  # these rows may have another sign
        schema = replace(schema, task=replace(given.task, nonnegative=False))
    if settings.task and settings.task != schema.task.name:
        raise FeduqError(
            f"task is {settings.task}, but the schema declares {'classes' if schema.classes else 'a range'}."
        )
    unused = non_input_keys(settings)
    if clash := [feature.name for feature in schema.features if key(feature.name) in unused]:
        raise FeduqError(
            f'"{clash[0]}" is the target, a group, a worker or ignored. Take it out of the schema\'s columns.'
        )
    return DataSummary(schema, {name: own.rows for name, (own, _) in facts.items()})


def _declared_schema(
    facts: Mapping[str, tuple[InputFormat, list[Label]]],
    settings: Settings,
    standardise: bool,
    declared: Declaration | None,
) -> Schema:
    encoder = shared_encoder({name: own for name, (own, _) in facts.items()}, settings)
    encoder = declared.encoder(encoder, standardise, bool(settings.text)) if declared else encoder
    encoder = as_floats(encoder) if standardise else encoder
    if declared and declared.task:
        return Schema(encoder, declared.task)
    classes = shared_order(label for _, labels in facts.values() for label in labels)
    classes = (0, 1) if settings.positive and not encoder.reads_table else classes
    if len(classes) < 2:
        what = "a table's columns and classes" if encoder.reads_table else "the target's range or classes"
        raise FeduqError(
            f"With epsilon, {what} cannot be learnt from the rows. Declare them public with --schema FILE.toml: "
            "see docs/privacy.md."
        )
    check_limit("classes", len(classes), "The target", "For a quantity, declare its range with --schema.")
    return Schema(encoder, Classification(classes=classes))
