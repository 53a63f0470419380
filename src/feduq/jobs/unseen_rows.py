"""Finding, for each of a site's rows, the weights that did not train on it.

A row's lot tells that, whether or not the row took part. Where lots follow from a row's place or from a secret, they
can be drawn again only for a file that begins with a worker's rows, which the model knows by their number and a hash.
"""

from collections.abc import Mapping

import numpy as np
import torch
from scipy.stats import mannwhitneyu

from feduq.calibration.scaling import Scaling
from feduq.config.settings import Settings
from feduq.data.checksums import fingerprint, joint_fingerprint
from feduq.data.holdout import Holdout, draw_lots, fold_of
from feduq.data.rows import Array, Index, Rows
from feduq.data.tables.column_names import category, key
from feduq.data.tables.table import Table
from feduq.errors import FeduqError, listing, warn, warn_on_card
from feduq.inference.batch_prediction import all_outputs
from feduq.inference.trained_model import Record, TrainedModel
from feduq.planning.datasets import Datasets, by_owner, split_rows
from feduq.planning.holdout import warn_of_doubt
from feduq.progress import log
from feduq.schema.fingerprint import encoded_fingerprint, unsealed

_IF_NEW = "If none of these rows trained it, pass --calibration-share 1."
_CHANCE = 0.01  # that a file of new rows is taken for one that trained


def unseen_rows(
    model: TrainedModel, name: str, rows: Rows, settings: Settings, all_new: bool
) -> tuple[list[Rows], Index | None]:
    """Return the rows that may calibrate the model, in parts, and the member that is to score each, [N].

    None stands for the whole model. `name` is that of the rows' file, and `settings` are those of the model's training.
    `all_new` is the user's word that no row trained, which only a hash overrules.
    """
    record = model.record
    holdout, folds = record.setup.holdout, record.remarks.get("folds")
    by_key = record.lots_stay and _show_units(record, name, rows)
    parts: Mapping[str, Rows] = {name: rows} if rows.owners is None else by_owner({name: rows})
    dealt = {} if by_key else _as_dealt(record, name, rows, settings)
    found, trained, unknown = [], list[str](), list[str]()
    for owner, own in (dealt or parts).items():
        worker = owner if owner in dealt and owner in record.workers else _worker_of(record, owner, own)
        lots = np.full(len(own), np.nan)  # of new rows
        if worker or not (all_new or (dealt and owner not in record.workers) or _is_new(record, owner, own)):
            if by_key and holdout.by == "worker" and not (worker := worker or _dealt_as(holdout, name, owner)):
                _warn_of_unknown(owner)
            elif by_key:
                lots = draw_lots(worker or owner, own, holdout)
                if holdout.clock and not folds and len(record.lineage) == 1:  # training ended before the last stretch
                    lots[holdout.clock.times(own) > holdout.clock.cuts[-1]] = np.nan
                would = lots >= holdout.share
                if would.any() and not (worker or folds or _shows_training(model, owner, own, would, settings)):
                    lots = np.full(len(own), np.nan)
                    _warn_of_unknown(owner)
            elif worker := worker or _likely_worker(record, owner, own):
                first = own.take(np.arange(count := record.workers[worker]))
                lots[:count] = _lots_by_place(record, worker, first, settings)
                if worker != owner and not all_new:  # what follows may be another worker's rows
                    own, lots = first, lots[:count]
            if not np.isnan(lots).all():
                (trained if worker else unknown).append(worker or owner)
        found.append((own, lots))
    if trained or unknown:
        warn_of_doubt(holdout)
        if folds:
            log.info("Each row is scored by the member that left its fold out, so that rows which trained may serve.")
            lots = np.concatenate([lots for _, lots in found])
            return [own for own, _ in found], np.where(
                np.isnan(lots), np.arange(len(lots)) % folds, fold_of(lots, folds)
            )
    if trained:
        log.info(f"The model trained on rows of {listing(trained)}, so only those that it held out are used.")
    if unknown:
        warn(
            f"feduq cannot tell which rows of {listing(unknown)} trained the model, but some seem to have. So it uses "
            f"only those that training would have held out. {_IF_NEW}"
        )
    return [own.take(np.flatnonzero(~(lots >= holdout.share))) for own, lots in found], None


def _shows_training(model: TrainedModel, name: str, rows: Rows, training: Array, settings: Settings) -> bool:
    """Return whether rows that no hash knows may be training rows. `training` [N] marks those that would have trained.

    Such rows do harm only by fitting the model better than the others. A gap that the test misses is about as small as
    the error that the few other rows alone would leave.
    """
    record, task = model.record, model.schema.task
    if any(name in own.workers for own in record.lineage) or _as_dealt(record, name, rows, settings):
        return True
    targets = task.encode(rows.labels)
    known = (task.class_of(targets) >= 0).numpy()
    samples = torch.from_numpy(all_outputs(model.sampler, None, (), rows).samples[:, known])
    scores, training = task.conformal_scores(samples, targets[known], Scaling()).numpy(), training[known]
    both = training.any() and not training.all()
    return bool(both and mannwhitneyu(scores[training], scores[~training], alternative="less").pvalue < _CHANCE)


def _warn_of_unknown(name: str) -> None:
    warn_on_card(
        "seen_rows",
        f"feduq cannot tell whether the model trained on rows of {name}, since they are not one worker's rows as "
        "it had them. All are used. If any of them trained the model, no promise holds.",
        "feduq cannot tell whether the model trained on the rows that the site calibrated it on. If any of them "
        "trained it, no promise holds.",
    )


def _show_units(record: Record, name: str, rows: Rows) -> bool:
    """Return whether the rows show what their lots follow from: their group, their time or their worker."""
    holdout = record.setup.holdout
    if holdout.clock:
        return isinstance(rows.x, Table) and key(holdout.clock.column) in rows.x.cells.columns
    if holdout.by == "worker":
        return rows.owners is not None or name in holdout.deal
    return rows.groups is not None or "group" not in record.config


def _is_new(record: Record, owner: str, rows: Rows) -> bool:
    """Return whether the rows have a value in `worker_column` that none of the model's trainings had."""
    # Where several files share a value, a worker's name has the file's in front.
    names = [f"/{category(name)}" for training in record.lineage for name in training.workers]
    known = rows.owners is not None and all(training.workers for training in record.lineage)
    return known and not any(name.endswith(f"/{category(owner)}") for name in names)


def _dealt_as(holdout: Holdout, file: str, owner: str) -> str | None:
    """Return the name under which an owner was dealt its lot, however it is spelt, or None if that is not plain."""
    alike = [name for name in holdout.deal if f"/{category(name)}".endswith(f"/{category(owner)}")]
    named = [name for name in alike if name in (owner, f"{file}/{owner}")] or alike
    return named[0] if len({holdout.deal[name] for name in named}) == 1 else None


def _as_dealt(record: Record, name: str, rows: Rows, settings: Settings) -> dict[str, Rows]:
    """Return the rows by worker if they begin with the very rows of all workers. Later rows come under ""."""
    if (count := sum(record.workers.values())) > len(rows) or not (settings.partition or rows.owners is not None):
        return {}
    first = {name: rows.take(np.arange(count))}
    parts = split_rows(Datasets(first, True, {}, {}), settings, False)[0] if settings.partition else by_owner(first)
    if joint_fingerprint({worker: fingerprint(parts[worker]) for worker in sorted(parts)}) != record.fingerprint:
        return {}
    return parts | ({"": rows.take(np.arange(count, len(rows)))} if count < len(rows) else {})


def _worker_of(record: Record, name: str, rows: Rows) -> str | None:
    """Return the worker whose hash these rows begin with, or None."""
    for worker, known in record.worker_fingerprints.items():
        count = record.workers[worker]
        grown = count < len(rows) and (rows.owners is None or worker == name)
        if (grown or count == len(rows)) and encoded_fingerprint(
            record.setup.schema, rows.take(np.arange(count))
        ) == known:
            return worker
    return None


def _likely_worker(record: Record, name: str, rows: Rows) -> str | None:
    """Return the worker that had as many rows, where no hash can tell, or None. Either comes with a warning.

    Other rows under a worker's name are refused.
    """
    unhashed = [worker for worker in record.workers if worker not in record.worker_fingerprints]
    likely = [worker for worker in unhashed if record.workers[worker] == len(rows)]
    likely = [name] if name in likely else likely
    if name in record.workers and likely != [name]:
        raise FeduqError(
            f"{name} trained the model, but with other rows than these or in another order, so its held-out rows "
            f"cannot be found. Pass its rows as they were. {_IF_NEW}"
        )
    if likely and (record.setup.holdout.secret or set(likely) <= set(record.remarks.get("pinned", ()))):
        return likely[0]  # whichever of them it is, its held-out rows cannot be found
    if likely != [name] and (len(likely) != 1 or rows.owners is not None or "partition" in record.config):
        _warn_of_unknown(name)
        return None
    warn_on_card(
        "seen_rows",
        f"These {len(rows):,} rows are taken to be those that {likely[0]} trained with, since they are as many. "
        "feduq cannot check that: unless they are in the same order, some that trained the model are used.",
        f"The site's rows were taken to be those of {likely[0]}, since they are as many. Unless they were in the same "
        "order, some that trained the model also calibrated it, and no promise holds.",
    )
    return likely[0]


def _lots_by_place(record: Record, worker: str, rows: Rows, settings: Settings) -> Array:
    """Return the lots [N] of the very rows that a worker had, or refuse the rows if those cannot be found."""
    holdout = record.setup.holdout
    if not holdout.share:
        raise FeduqError(f"These are the rows of {worker}, and the model trained on all of them. Pass new rows.")
    if holdout.secret:
        raise FeduqError(
            f"These are the rows of {worker}, and with epsilon it is a secret which trained. Pass new rows."
        )
    if worker in record.remarks.get("pinned", ()):
        if (lots := unsealed(record.setup.schema, rows, record.sealed_split, record.remarks.get("folds"))) is None:
            raise FeduqError(
                f"These are the rows of {worker}, which has a roster and keeps it a secret which trained. Pass "
                "new rows, or the copy of the model that is under models/ in that site's folder."
            )
        return lots
    if settings.group and rows.groups is None:
        raise FeduqError(f'These are the rows of {worker}. To find the held-out ones, they need "{settings.group}".')
    return draw_lots(worker, rows, holdout)
