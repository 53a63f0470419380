"""Writing the model card, and its sections on the workers, the method and the files."""

from importlib.metadata import version
from pathlib import Path

from feduq.atomic_write import CARD, CARD_MARK
from feduq.calibration.statuses import Calibrated
from feduq.errors import listing
from feduq.federation.update_transforms import describe_outliers
from feduq.inference.model_card.coefficients import coefficients_section
from feduq.inference.model_card.figures import figures_section
from feduq.inference.model_card.inputs import prediction_section
from feduq.inference.model_card.markdown import bullets, quoted, table, text
from feduq.inference.model_card.promises import limits_section, privacy_section, promises_section
from feduq.inference.trained_model import Record
from feduq.models.architectures import BUILT_IN

_MOST_WORKERS = 50  # in the table
_METHODS = {
    "global": "one model, which all workers train and which is averaged in every round",
    "local-ensemble": "an ensemble in which each worker trains a member alone",
    "global-ensemble": "an ensemble of several models, each trained by all workers",
    "coordinators-fixed": "an ensemble in which a fixed group of workers trains each member",
    "coordinators-random": "an ensemble in which the workers move between the members at random",
    "rotating-ensemble": "an ensemble in which the workers take turns at the members",
    "mc-dropout": "one averaged model, which answers several times with parts of it switched off at random",
    "swag": "one averaged model, with several draws from a Gaussian over its weights",
    "swag-rounds": "one averaged model, with several draws from a Gaussian over its last rounds' weights",
    "laplace": "one averaged model, with several draws from a Gaussian over its last layer",
    "cross-ensemble": "an ensemble in which each member leaves out one fold of the rows",
    "one-round": "a last layer that is solved in one exchange from the workers' summed features",
    "pooled": "one model that is trained on all rows in one place, which is not federated",
}


def write_card(folder: Path, record: Record, calibrated: Calibrated, weights_sha256: str) -> None:
    """Write the folder's README.md. The record must be one without paths."""
    sections = {
        "What it predicts": prediction_section(record, calibrated),
        "Who took part": _workers(record),
        "Warnings about the data": _data_warnings(record),
        "Method": _method(record),
        "What is promised": promises_section(record, calibrated),
        "What is not promised": limits_section(record, calibrated),
        "Privacy budget": privacy_section(record),
        "Held-out figures": figures_section(record, calibrated),
        "Coefficients": coefficients_section(record),
        "Files": _files(record, weights_sha256),
    }
    blocks = [f"# Model card: {quoted(record.target)}" if record.target else "# Model card"]
    for title, own in sections.items():
        blocks += [f"## {title}", *filter(None, own)] if any(own) else []
    (folder / CARD).write_text("\n\n".join([*blocks, CARD_MARK]) + "\n", encoding="utf-8")


def _workers(record: Record) -> list[str]:
    """Name the workers with their rows, and say whether they were real sites."""
    workers, remarks = record.workers, record.remarks
    who = (
        "real sites, each of which kept its rows" if record.names_path("federation") else "a simulation on one machine"
    )
    who += f", on {text(record.date)}" if record.date else ""
    sentences = [f"It was trained by {who}. Workers: {len(workers):,}. Rows in all: {sum(workers.values()):,}."]
    if "partition" in record.config:
        sentences.append(f"They are parts of one data set, split as {quoted(record.config['partition'])}.")
    by_class = zip(record.setup.schema.classes, record.class_counts, strict=False)
    if counts := [f"{quoted(label)} {count:,}" for label, count in by_class]:
        sentences.append(f"Rows by class: {listing(counts, 30)}.")
    notes = [
        f"The site {quoted(name)} missed {count:,} exchanges." for name, count in remarks.get("absent", {}).items()
    ]
    for name, things in remarks.get("withheld", {}).items():
        notes += [f"The site {quoted(name)} withheld {text(what)}." for what in things]
    if attackers := record.config.get("poisoned_workers"):
        notes.append(f"**Simulated attackers were among the workers: {text(attackers)}.**")
    blocks = [" ".join(sentences), _rows_by_worker(workers), bullets(notes)]
    for earlier in record.lineage[1:]:
        when = f"on {text(earlier.date)}" if earlier.date else "at an unknown date"
        if earlier.workers:
            blocks += [f"That training went on from a model that these workers trained {when}."]
            blocks += [_rows_by_worker(earlier.workers)]
        else:
            blocks += ["That training went on from an earlier model, whose rows this card does not describe."]
    return blocks


def _rows_by_worker(workers: dict[str, int]) -> str:
    rows = [(text(name), f"{count:,}") for name, count in workers.items()]
    if rest := list(workers.values())[_MOST_WORKERS:]:
        rows[_MOST_WORKERS:] = [(f"{len(rest):,} more", f"{sum(rest):,}")]
    return table(("Worker", "Rows"), rows)


def _data_warnings(record: Record) -> list[str]:
    """List what looked wrong in the workers' rows, and the workers whose updates stood out."""
    said = list(record.data_warnings)
    if outliers := record.remarks.get("standing_out"):
        said.append(f"{describe_outliers(outliers)} Their rows may differ, or they may be attackers.")
    return [bullets(f"**Warning.** {text(sentence)}" for sentence in said)]


def _method(record: Record) -> list[str]:
    """Name the method, the network and the length of training."""
    network, backbone = record.setup.model.name, record.setup.schema.encoder.pretrained
    base = record.remarks.get("definition", {}).get("base")
    meaning = f"the authors' own variant of {text(base)}" if base else _METHODS.get(record.method)
    items = [
        f"Method: {text(record.method)}{f', {meaning}' if meaning else ''}.",
        f"Network: {text(network)}, {'built into feduq' if network in BUILT_IN else 'which is code of its authors'}.",
    ]
    if backbone:
        tuning = f"fine-tuned with adapters of rank {backbone.lora:,}" if backbone.lora else "frozen"
        items.append(f"Pretrained backbone: {text(backbone.name)}, {tuning}.")
    if rounds := record.remarks.get("rounds"):
        items.append(f"Rounds of training: {record.remarks.get('best_round', len(rounds)):,}.")
    if rows := record.remarks.get("recalibrated_on"):
        items.append(f"One site then set the probabilities and thresholds anew, on {rows:,} rows of its own.")
        if record.site_columns.get("columns"):
            items.append("The model holds means and shares of that site's columns, for `feduq monitor`.")
    elif record.setup.holdout.share:
        items.append(_held_out(record))
    return [bullets(items)]


def _held_out(record: Record) -> str:
    """Say how many rows were held out or, where they were not all counted, by which rule."""
    config, rows = record.config, record.held_out.get("rows")
    if folds := record.remarks.get("folds"):
        amount = f"All rows trained, in {folds} folds. Each was scored by the one member that never saw it"
    elif rows and not record.remarks.keys() & {"withheld", "absent"}:
        amount = f"{rows:,} rows, or {rows / sum(record.workers.values()):.0%}, were held out of training"
    else:
        amount = f"Rows were held out of training with a chance of {record.setup.holdout.share:.0%}"
    together = f" Rows with the same {quoted(config['group'])} were kept together." if "group" in config else ""
    return f"{amount}, to calibrate the model.{together}"


def _files(record: Record, weights_sha256: str) -> list[str]:
    """Say which files make the model, which of them names paths, and what else it takes to open it."""
    needs = [
        "" if record.setup.model.name in BUILT_IN else "the network's code, as `--model file.py:factory`",
        "the backbone's folder, as `--backbone`" if "backbone" in record.omitted_paths else "",
        "the method's code, in Python" if "link" in record.remarks.get("definition", {}) else "",
    ]
    more = f" It also needs {' and '.join(filter(None, needs))}." if any(needs) else ""
    return [
        "`model.json` and `weights.safetensors` are the model, and feduq refuses to open it if either has changed. "
        f"`feduq predict MODEL DATA` gives its answers, where MODEL is this folder.{more}",
        "Neither `model.json` nor this card names a path. Only `config.toml` does, since it repeats the run. The model "
        "opens without it, so leave it out when you pass the model on.",
        f"The SHA-256 of the weights is {text(weights_sha256)}.",
        f"feduq {text(version('feduq'))} wrote this card. Saving a model into this folder again rewrites it, so keep "
        "your own notes in another file.",
    ]
