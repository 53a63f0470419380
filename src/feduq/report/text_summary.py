"""Summing up the table of results in plain sentences."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from feduq.errors import listing
from feduq.federation.update_transforms import describe_outliers
from feduq.report.repeat_statistics import Spread, methods, spreads, winner
from feduq.report.tables import Runs, decimal, targets
from feduq.tasks.task import Task

_LEADS = "leads by more than the spread"


def verdict(task: Task, runs: Runs, failures: Runs = ()) -> list[str]:
    """Return the main findings, as one sentence each."""
    quality, show = spreads(runs, (task.headline,)), partial(task.show, digits=1)
    opening = f"{task.headline_title[0].upper()}{task.headline_title[1:]} is"
    sentences = [_sentence(opening, quality, show, winner(quality, task.higher_is_better))]
    if "pooled" in quality and len(quality) > 1:
        sentences.append(f"With all rows in one place it is {show(quality['pooled'].mean)}.")
    if attacked := spreads(runs, (f"fgsm_{task.headline}",)):
        sentences.append(
            _sentence(
                "On test rows that FGSM has attacked it is", attacked, show, winner(attacked, task.higher_is_better)
            )
        )
    sentences += _failures(runs, failures) + _outliers(runs) + _privacy(runs)
    for path in targets(task, runs):
        what = task.told_apart if path == ("errors",) else f"{path[1]} from the test rows"
        for score in ("entropy",) if path == ("errors",) else ("entropy", "ood_score"):
            figures = spreads(runs, (*path, score, "auroc"))
            top = max((spread.mean for spread in figures.values()), default=1)
            if top < 0.55:
                sentences.append(f"The score {score} fails to tell {what}: its AUROC is at most {decimal(top)}.")
            else:
                best = winner(figures, chance=0.5)
                sentences.append(_sentence(f"The score {score} tells {what} with an AUROC of", figures, decimal, best))
    if len(runs) == len(methods(runs)) > 1:
        sentences.append("One repeat has no spread, so no method is named the best: raise repeats.")
    elif len(methods(runs)) > 1:
        named = any(_LEADS in text for text in sentences)
        sentences.append(f"{'Otherwise no' if named else 'No'} method {_LEADS} in these.")
    return [text for text in sentences if text]


def _failures(runs: Runs, failures: Runs) -> list[str]:
    """Return a sentence for each method that failed in some or all repeats."""
    sentences = []
    for method, count in Counter(failure["method"] for failure in failures).items():
        left = sum(run["method"] == method for run in runs)
        some = f"{method} failed in {count} of {count + left} repeats, and its figures are those of the others."
        sentences.append(some if left else f"{method} failed, and so has no figures.")
    return sentences


def _outliers(runs: Runs) -> list[str]:
    """Name the attackers and the outliers of the first repeat, by the first method that finds any."""
    first = [run for run in runs if run.get("seed") == runs[0].get("seed")]
    planted = [f"The simulated attackers are {listing(run['poisoned'], 20)}." for run in first if "poisoned" in run]
    return planted[:1] + [describe_outliers(run["standing_out"]) for run in first if "standing_out" in run][:1]


def _privacy(runs: Runs) -> list[str]:
    """Return sentences on the ε that training spent and on what it does not cover. Without epsilon there are none."""
    if not (private := [run for run in runs if "epsilon" in run]):
        return []
    each, total = max(run["epsilon"] for run in private), private[0].get("epsilon_total", 0)
    sentences = [f"Training spent ε = {each:.3g} at δ = {private[0]['delta']:g} on each row."]
    if "start_from" in (excluded := private[0].get("epsilon_excludes", "")):
        sentences.append("That leaves out whatever the model that it started from reveals.")
    if "partition" in excluded:
        sentences.append("It leaves out what the simulated workers' sizes tell of the classes' counts.")
    if total > each:
        sentences.append(f"That is for each model alone: to publish all of them spends ε = {total:.3g}.")
    return [*sentences, "A person with several rows is protected less, and the test rows not at all."]


def _sentence(opening: str, figures: dict[str, Spread], show: Callable[[float], str], best: str | None) -> str:
    """Complete `opening` with the range of the methods' figures, and name the `best` method if there is one.

    `pooled` is left out unless it is the only method. Without figures the sentence is empty.
    """
    federated = {name: spread for name, spread in figures.items() if name != "pooled"} or figures
    if not federated:
        return ""
    low, high = (show(end(spread.mean for spread in federated.values())) for end in (min, max))
    span = low if low == high else f"{low} to {high}"
    if best:
        return f"{opening} {span}, and {best} {_LEADS}."
    return f"{opening} {span}."
