"""Finding a `linear` model's coefficients at the end of `fit`: Newton's method on summed gradients and Hessians.

The result is the maximum-likelihood fit of the pooled rows (GLORE, Wu et al. 2012). Below, P counts the intercepts and
the terms, in that order.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from scipy.linalg import solve_triangular
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from feduq.data.rows import Array
from feduq.encoders.terms import Term
from feduq.errors import FeduqError, listing, warn
from feduq.federation.protocol import Workers
from feduq.federation.traffic import Metered
from feduq.inference.coefficients import INTERCEPT, Coefficients, check_can_have_coefficients
from feduq.inference.trained_model import Record, TrainedModel
from feduq.statistics.coefficient_sums import Derivatives, Movers, NewtonSums, TermCounts
from feduq.statistics.registry import MOST_ASKED
from feduq.tasks.plain_likelihoods import PlainLikelihood

_MOST_STEPS = MOST_ASKED["newton_sums"] - 2  # the first sums and the groups' products are asked for too
_CONVERGED = 1e-12  # Newton's decrement, for each row
_ALIASED = 1e-10  # of a term's sum of squares that the earlier terms leave unexplained
_GROWTH = 1.5  # of a variance in the last step. Under separation each step multiplies it by about e.
_FEW_GROUPS = 30
_quoted = '"{}"'.format


class _NoEstimate(FeduqError):
    """Says why the rows give no coefficients, in words that may stand on the card."""


def with_coefficients(model: TrainedModel, workers: Workers, min_rows: int) -> TrainedModel:
    """Return the model with its coefficients, if it is of a kind that has any. A failure here loses only those."""
    try:
        check_can_have_coefficients(record := model.record)
    except FeduqError:
        return model
    metered = Metered(workers)
    try:
        found = pooled_coefficients(metered, record, min_rows)
    except FeduqError as error:
        warn(f"The model has no coefficients, but predicts as usual. {error}")
        failed = "A site did not send its sums. Fit the model again."
        found = Coefficients(caveats=[str(error) if isinstance(error, _NoEstimate) else failed])
    sent = model.calibrated.bytes + metered.cost.bytes_up + metered.cost.bytes_down
    return replace(model, record=replace(record, coefficients=found), calibrated=replace(model.calibrated, bytes=sent))


def pooled_coefficients(workers: Workers, record: Record, min_rows: int) -> Coefficients:
    """Fit the task's plain likelihood to all of the workers' rows, and warn of what had to be left out."""
    setup, rows = record.setup, sum(record.workers.values())
    likelihood, every = setup.schema.task.plain_likelihood, setup.schema.encoder.terms
    chosen, references, rare = _choose_terms(every, workers.total(TermCounts(), setup), min_rows)
    terms = [every[at] for at in chosen]
    names = [INTERCEPT] * likelihood.intercepts + [own.name for own in terms]

    def ask(estimates: Array, clustered: bool = False, first: Derivatives | None = None) -> Derivatives:
        sums = workers.total(NewtonSums(chosen, torch.from_numpy(estimates), clustered), setup)
        if first and sums.rows != first.rows:
            raise _NoEstimate("A site was absent for some of the sums. Fit the model again.")
        return sums

    first = ask(np.zeros(len(names)))
    free, said = _independent(first.hessian.numpy(), names)
    if first.rows < max(min_rows, len(free) + 1):
        raise _NoEstimate(f"The sums are of {first.rows:,} rows of {rows:,}, too few for {len(terms):,} terms.")
    if first.groups == 1:
        raise _NoEstimate("All rows are of one group, so there are no cluster-robust intervals.")
    to_units, origin = _own_units(likelihood, terms)
    estimates, sums, inverse, growing = _newton(partial(ask, first=first), first, free, to_units, likelihood)
    freedom, variance = first.observations - len(free), (to_units @ inverse * to_units).sum(1)
    if first.groups:  # the sandwich, with the correction that Stata and statsmodels make
        sums, bread = ask(estimates, True, first), to_units @ inverse
        variance = (bread @ sums.group_products.numpy() * bread).sum(1)
        variance *= sums.groups / (sums.groups - 1) * (sums.observations - 1) / freedom
    elif likelihood.has_dispersion:
        variance *= 2 * float(sums.loss) / freedom
    by_t = likelihood.has_dispersion and not first.groups
    lines = _intervals(to_units @ estimates + origin, variance, freedom if by_t else 0)

    shown = [at for at in free if at >= likelihood.intercepts or likelihood.unit]
    if separated := [_quoted(names[at]) for at in shown if growing[at]]:
        said.append(
            f"No finite coefficient exists for {listing(separated, 20)}: alone or together, these terms tell the "
            "outcome of some rows without fail (separation). Join rare levels, or leave a column out with ignore."
        )
    if not (found := {names[at]: lines[at] for at in shown if not growing[at]}).keys() - {INTERCEPT}:
        raise _NoEstimate(" ".join(said) or f"No term is moved by {min_rows} rows.")
    if first.rows < rows:
        said.append(
            f"The coefficients are not those of the pooled rows. They rest on {first.rows:,} of {rows:,}, since a site "
            "was absent, or withheld rows that its sums would have shown."
        )
    if 0 < first.groups < _FEW_GROUPS:
        said.append(f"With only {first.groups} groups, the coefficients' cluster-robust intervals may be too narrow.")
    for sentence in said:
        warn(sentence)
    if rare:
        where = " (a real site counts so few of its own as none)" * record.names_path("federation")
        said.append(f"Fewer than {min_rows} rows move these terms{where}, so they are left out: {', '.join(rare)}.")
    return Coefficients(terms=found, rows=first.rows, groups=first.groups, references=references, caveats=said)


def _choose_terms(terms: list[Term], movers: Movers, min_rows: int) -> tuple[tuple[int, ...], list[str], list[str]]:
    """Return the places of the terms to fit, and the names of the reference levels and of the terms with few rows.

    Gaps come last, so that of two collinear terms it is the gap that is left out.
    """
    commonest: dict[str, int] = {}
    for at in np.argsort(-movers.above.numpy(), kind="stable").tolist():
        if terms[at].role == "level":
            commonest.setdefault(terms[at].column, at)
    columns = {name: at for at, name in enumerate(dict.fromkeys(own.column for own in terms))}

    def order(at: int) -> tuple[bool, int, bool, str]:
        return terms[at].role == "gap", columns[terms[at].column], terms[at].role == "rarer levels", terms[at].name

    references, enough = sorted(commonest.values()), movers.at_least >= min_rows
    others = sorted(set(range(len(terms))) - {*references}, key=order)
    rare = [_quoted(terms[at].name) for at in others if not enough[at]]
    return tuple(at for at in others if enough[at]), [terms[at].name for at in references], rare


def _independent(hessian: Array, names: list[str]) -> tuple[list[int], list[str]]:
    """Return the places of the terms that no earlier ones add up to, and a sentence on each of the others.

    It is Cholesky's factorisation, which skips a column that has nothing left.
    """
    free, said, factor, sizes = list[int](), [], np.zeros_like(hessian), np.sqrt(hessian.diagonal())
    for at, name in enumerate(names):
        rest = hessian[:, at] - factor @ factor[at]
        if rest[at] > _ALIASED * hessian[at, at]:
            factor[:, at] = rest / np.sqrt(rest[at])
            free.append(at)
        elif name != INTERCEPT and free:
            shares = solve_triangular(factor[np.ix_(free, free)], factor[at, free], lower=True, trans="T")
            others = [names[own] for own in np.array(free)[np.abs(shares) * sizes[free] > 1e-4 * sizes[at]]]
            others = [_quoted(own) for own in others if own != INTERCEPT]
            why = f"is collinear with {listing(others)}" if others else "is the same in all rows that were summed"
            said.append(f'"{name}" has no coefficient, since it {why}.')
    return free, said


def _newton(
    ask: Callable[[Array], Derivatives], sums: Derivatives, free: list[int], to_units: Array, model: PlainLikelihood
) -> tuple[Array, Derivatives, Array, Array]:
    """Return the estimates [P], their sums, the inverse Hessian [P, P], and a mask of the terms that have no limit.

    Under separation the loss settles while some estimates run on. Their variances never stop growing, and the other
    estimates converge as they would without the separated rows.
    """
    estimates, before, length = np.zeros(len(to_units)), np.full(len(to_units), np.inf), 1.0
    for _ in range(_MOST_STEPS):
        inverse, gradient = _inverse(sums.hessian.numpy(), free), sums.gradient.numpy()
        step, variance = -inverse @ gradient, (to_units @ inverse * to_units).sum(1)
        if float(sums.loss) < model.separated_below:
            return estimates, sums, inverse, np.ones(len(step), bool)
        if -gradient @ step < _CONVERGED * sums.rows:
            return estimates + step, sums, inverse, variance > _GROWTH * before
        tried = ask(estimates + length * step)
        if tried.loss <= sums.loss + 1e-12 * (sums.loss.abs() + sums.rows):
            estimates, sums, before, length = estimates + length * step, tried, variance, 1.0
        else:
            length /= 4
    raise _NoEstimate(f"Newton's method did not converge in {_MOST_STEPS} steps. Look for wild values or separation.")


def _inverse(hessian: Array, free: list[int]) -> Array:
    """Return the inverse among the free terms, and zeros elsewhere. Separation can leave it all but singular."""
    among, result = np.ix_(free, free), np.zeros_like(hessian)
    sizes = np.sqrt(hessian[among].diagonal().clip(min=1e-100))
    values, vectors = np.linalg.eigh(hessian[among] / sizes / sizes[:, None])
    result[among] = vectors / values.clip(min=1e-15) @ vectors.T / sizes / sizes[:, None]
    return result


def _own_units(likelihood: PlainLikelihood, terms: list[Term]) -> tuple[Array, Array]:
    """Return the matrix [P, P] and the offset [P] that take standardised estimates to the columns' own units."""
    (origin, unit), first = likelihood.unit or (0.0, 1.0), likelihood.intercepts
    matrix = np.diag([1.0] * first + [1 / own.scale for own in terms])
    matrix[:first, first:] = [-own.centre / own.scale for own in terms]
    return unit * matrix, origin * (np.arange(len(matrix)) < first)


def _intervals(estimates: Array, variance: Array, freedom: int) -> list[tuple[float, float, float, float]]:
    """Return each estimate with its 95% Wald interval and p-value, by Student's t, or with no `freedom` the normal."""
    errors = np.sqrt(variance.clip(min=1e-300))
    below, quantile = (partial(stdtr, freedom), stdtrit(freedom, 0.975)) if freedom else (ndtr, ndtri(0.975))
    columns = estimates, estimates - quantile * errors, estimates + quantile * errors
    return [*map(tuple, np.column_stack([*columns, 2 * below(-np.abs(estimates) / errors)]).tolist())]
