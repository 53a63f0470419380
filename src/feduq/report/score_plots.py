"""Plots of how far the scores and probabilities of the first repeat can be trusted."""

import numpy as np
from scipy.special import erf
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
_DIAGONAL = "Below the diagonal a model is too sure, and above it too modest."


def roc_curves(results: Results) -> Plot | None:
    """Plot how well each score tells unfamiliar rows from test rows, and entropy wrong answers from right ones."""
    good, bad = results.task.right_and_wrong
    scores = [score for score in ("entropy", "ood_score") if score in score_names(results.runs)]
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
        groups = dict(zip(results.task.right_and_wrong, (score[right], score[~right]), strict=True))
        groups |= {f"unfamiliar: {key}": strange.scores["entropy"] for key, strange in result.ood.items()}
        edges = np.histogram_bin_edges(np.concatenate(list(groups.values())), 24)
        for (label, values), colour in zip(groups.items(), colours(groups).values(), strict=True):
            shares = np.histogram(values, edges)[0] / max(1, len(values))
            ax.stairs(shares, edges, fill=True, alpha=0.45, color=colour, label=label)
        ax.set(title=short(name), xlabel="entropy")
    axes[0].set_ylabel("share of the group")
    return plot("Score histograms", "The less the groups overlap, the better a threshold parts them.", figure)


def reliability(results: Results) -> Plot:
    """Plot accuracy against confidence."""
    figure, axes = panels(len(results.by_method), across=4, height=2.4, sharex=True, sharey=True)
    for ax, (name, colour) in zip(axes, colours(results.by_method).items(), strict=True):
        result = results.by_method[name]
        top = present(result.test.probabilities).max(1)
        rows, confidence, accuracy = _reliability(top, _right(results, result), 15)
        ax.plot([0, 1], [0, 1], ":", color="#999999")
        ax.plot(confidence, accuracy, color=colour, linewidth=0.7)
        ax.scatter(confidence, accuracy, 4 + 90 * np.sqrt(rows / rows.sum()), color=colour, clip_on=False)
        ax.set(title=f"{short(name)}, ECE {result.run['ece']:.3f}", xlabel="confidence")
    axes[0].set_ylabel("accuracy")
    return plot("Reliability", f"{_DIAGONAL} A larger dot holds more rows.", figure)


def gaussian_reliability(results: Results) -> Plot:
    """Plot the share of rows inside an interval of the predicted Gaussian against its level."""
    figure, axes = panels(len(results.by_method), across=4, height=2.4, sharex=True, sharey=True)
    for ax, (name, colour) in zip(axes, colours(results.by_method).items(), strict=True):
        test = results.by_method[name].test
        levels = np.sort(erf(np.abs(present(test.mean) - _truth(results)) / present(test.std) / np.sqrt(2)))
        ax.plot([0, 1], [0, 1], ":", color="#999999")
        ax.plot(_GRID, np.searchsorted(levels, _GRID, "right") / len(levels), color=colour)
        ax.set(title=short(name), xlabel="level of the Gaussian's interval")
    axes[0].set_ylabel("share of rows inside")
    return plot("Reliability", _DIAGONAL, figure)


def retention(results: Results) -> Plot:
    """Plot the headline figure of the answers that are kept, as those of highest entropy are left out."""
    (figure, (ax,)), task = panels(1), results.task
    for name, colour in colours(results.by_method).items():
        test = results.by_method[name].test
        squared = task.errors(test, _truth(results))[np.argsort(test.scores["entropy"], kind="stable")] ** 2
        kept = np.unique(np.ceil(_GRID[20:] * len(test)).astype(int))
        quality = np.array([*map(task.quality, np.cumsum(squared)[kept - 1], kept)])
        ax.plot(100 * kept / len(test), task.scale * quality, color=colour, label=name)
    ax.set(xlabel="answers kept, %", ylabel=f"{task.headline_title} of those kept" + (task.sign and f", {task.sign}"))
    caption = "The answers of lowest entropy are kept, and the rest handed to a person."
    subject = task.headline_title.capitalize() if task.higher_is_better else "Error"
    return plot(f"{subject} against the share of answers kept", caption, figure)


def against_truth(results: Results) -> Plot:
    """Plot the predicted means against the true values."""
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


def _truth(results: Results) -> Array:
    return results.sets.truth(results.schema.task)


def _right(results: Results, result: MethodResult) -> Array:
    """Mark the test rows whose answer is right or, in regression, not among the largest errors."""
    return ~results.schema.task.mistakes(result.test, _truth(results))
