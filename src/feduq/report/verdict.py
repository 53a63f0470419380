"""What the table shows, in plain sentences."""

from collections.abc import Callable

from feduq.report.summary import Spread, methods, spreads, winner
from feduq.report.tables import Runs, decimal, targets


def verdict(runs: Runs) -> list[str]:
    accuracy = spreads(runs, ("accuracy",))
    sentences = [_sentence("Accuracy is", accuracy, "{:.1%}".format)]
    if "pooled" in accuracy and len(accuracy) > 1:
        sentences.append(f"With all rows in one place it is {accuracy['pooled'].mean:.1%}.")
    for path in targets(runs):
        what = "wrong answers from right ones" if path == ("errors",) else f"{path[1]} from the test rows"
        figures = spreads(runs, (*path, "entropy", "auroc"))
        sentences.append(_sentence(f"Entropy tells {what} with an AUROC of", figures, decimal))
    if len(runs) == len(methods(runs)) > 1:
        sentences.append("One repeat has no spread, so no method is named the best: set repeats to 3 or more.")
    return [sentence for sentence in sentences if sentence]


def _sentence(opening: str, figures: dict[str, Spread], show: Callable[[float], str], higher: bool = True) -> str:
    rivals = {name: spread for name, spread in figures.items() if name != "pooled"} or figures
    if not rivals:
        return ""
    low, high = (show(end(spread.mean for spread in rivals.values())) for end in (min, max))
    span = low if low == high else f"{low} to {high}"
    if best := winner(rivals, higher):
        return f"{opening} {span}, and {best} leads by more than the spread."
    if len(rivals) > 1 and all(spread.std is not None for spread in rivals.values()):
        return f"{opening} {span}, and no method leads by more than the spread."
    return f"{opening} {span}."
