"""Plots of how far the scores and probabilities of the first repeat can be trusted."""

import numpy as np
import torch
from sklearn.metrics import roc_curve

from feduq.data.rows import Array
from feduq.evaluation.local_evaluation import MethodResult
from feduq.evaluation.results import Results
from feduq.metrics import _reliability
from feduq.report.plot_style import Plot, colours, panels, plot, short
from feduq.report.tables import score_names
from feduq.tasks.prediction import present

_GRID = np.linspace(0, 1, 401)
_DOTS = 400


def roc_curves(results: Results) -> Plot | None:
    """Plot how well each score tells unfamiliar rows from test rows, and entropy wrong answers from right ones."""
    good, bad = _words(results)
    scores = [score for score in ("entropy", "distance") if score in score_names(results.runs)]
    shown = [(key, score) for key in results.unfamiliar for score in scores] + [(None, "entropy")]
    figure, axes = panels(len(shown))
    for ax, (key, score) in zip(axes, shown, strict=True):
        for name, colour in colours(results.by_method).items():
            result = results.by_method[name]
            if score not in result.test.scores or key not in (None, *result.ood):
                continue
            values, right = result.test.scores[score], _right(results, result)
            negatives, positives = (
                (values[right], values[~right]) if key is None else (values, result.ood[key].scores[score])
            )
            if len(negatives) and len(positives):
                truth = np.arange(len(negatives) + len(positives)) >= len(negatives)
                false, true, _ = roc_curve(truth, np.concatenate([negatives, positives]))
                ax.plot([0, *_GRID], [0, *np.interp(_GRID, false, true)], color=colour, label=name)
        title, x, y = (bad.capitalize(), good, bad) if key is None else (short(key, 22), "test rows", "unfamiliar rows")
        ax.plot([0, 1], [0, 1], ":", color="#999999")
        ax.set(title=f"{title}, by {score}", xlabel=f"share of {x} flagged", ylabel=f"share of {y} flagged")
    caption = "Flagging rows by a score, at every threshold. The top left is perfect, and the diagonal is chance."
    return plot("ROC curves", caption, figure)


def histograms(results: Results) -> Plot | None:
    """Plot, for each method, the distribution of entropy over right answers, wrong answers and unfamiliar rows."""
    figure, axes = panels(len(results.by_method), across=4, height=2.2, sharey=True)
    for ax, (name, result) in zip(axes, results.by_method.items(), strict=True):
        score, right = result.test.scores["entropy"], _right(results, result)
        groups = dict(zip(_words(results), (score[right], score[~right]), strict=True))
        groups |= {f"unfamiliar: {key}": strange.scores["entropy"] for key, strange in result.ood.items()}
        edges = np.histogram_bin_edges(np.concatenate(list(groups.values())), 24)
        for (label, values), colour in zip(groups.items(), colours(groups).values(), strict=True):
            shares = np.histogram(values, edges)[0] / max(1, len(values))
            ax.stairs(shares, edges, fill=True, alpha=0.45, color=colour, label=label)
        ax.set(title=short(name), xlabel="entropy")
    axes[0].set_ylabel("share of the group")
    return plot("Score histograms", "The less the groups overlap, the better a threshold parts them.", figure)


def reliability(results: Results) -> Plot | None:
    """Plot accuracy against confidence or, in regression, the share of rows in an interval against its level."""
    figure, axes = panels(len(results.by_method), across=4, height=2.4, sharex=True, sharey=True)
    regression = results.regression
    for ax, (name, colour) in zip(axes, colours(results.by_method).items(), strict=True):
        result = results.by_method[name]
        ax.plot([0, 1], [0, 1], ":", color="#999999")
        if regression:
            error = np.abs(_errors(results, result)) / present(result.test.std)
            levels = np.sort(torch.erf(torch.from_numpy(error / np.sqrt(2))).numpy())
            ax.plot(_GRID, np.searchsorted(levels, _GRID, "right") / len(levels), color=colour)
            ax.set(title=short(name), xlabel="level of the Gaussian's interval")
            continue
        top = present(result.test.probabilities).max(1)
        rows, confidence, accuracy = _reliability(top, _right(results, result), 15)
        ax.plot(confidence, accuracy, color=colour, linewidth=0.7)
        ax.scatter(confidence, accuracy, 4 + 90 * np.sqrt(rows / rows.sum()), color=colour, clip_on=False)
        ax.set(title=f"{short(name)}, ECE {result.run['ece']:.3f}", xlabel="confidence")
    axes[0].set_ylabel("share of rows inside" if regression else "accuracy")
    caption = "Below the diagonal a model is too sure, and above it too modest."
    return plot("Reliability", caption + ("" if regression else " A larger dot holds more rows."), figure)


def retention(results: Results) -> Plot | None:
    """Plot the accuracy or RMSE of the answers that are kept, as those of highest entropy are left out."""
    figure, (ax,) = panels(1)
    regression = results.regression
    for name, colour in colours(results.by_method).items():
        result = results.by_method[name]
        values = _errors(results, result) ** 2 if regression else 100.0 * _right(results, result)
        kept = np.unique(np.ceil(_GRID[20:] * len(values)).astype(int))
        means = np.cumsum(values[np.argsort(result.test.scores["entropy"], kind="stable")])[kept - 1] / kept
        ax.plot(100 * kept / len(values), np.sqrt(means) if regression else means, color=colour, label=name)
    ax.set(xlabel="answers kept, %", ylabel="RMSE of those kept" if regression else "accuracy of those kept, %")
    caption = "The answers of lowest entropy are kept, and the rest handed to a person."
    return plot(f"{'Error' if regression else 'Accuracy'} against the share of answers kept", caption, figure)


def against_truth(results: Results) -> Plot | None:
    """Plot the predictions of a regression against the true values. Return None for classification."""
    if not results.regression:
        return None
    figure, axes = panels(len(results.by_method), across=4, height=2.6, sharex=True, sharey=True)
    truth = _truth(results)
    shown = np.random.default_rng(0).permutation(len(truth))[:_DOTS]
    for ax, (name, colour) in zip(axes, colours(results.by_method).items(), strict=True):
        ax.axline((truth.mean(), truth.mean()), slope=1, linestyle=":", color="#999999")
        predicted = present(results.by_method[name].test.mean)
        ax.plot(truth[shown], predicted[shown], ".", color=colour, alpha=0.4, markersize=4)
        ax.set(title=short(name), xlabel="true value")
    axes[0].set_ylabel("prediction")
    return plot("Predictions against the truth", f"At most {_DOTS} test rows.", figure)


def _words(results: Results) -> tuple[str, str]:
    """Return the plots' labels for the good answers and for the bad ones."""
    return ("other answers", "largest errors") if results.regression else ("right answers", "wrong answers")


def _truth(results: Results) -> Array:
    return results.sets.truth(results.schema.task)


def _errors(results: Results, result: MethodResult) -> Array:
    return present(result.test.mean) - _truth(results)


def _right(results: Results, result: MethodResult) -> Array:
    """Mark the test rows whose answer is right or, in regression, not among the largest errors."""
    return ~results.schema.task.mistakes(result.test, _truth(results))
