import json

import numpy as np
import pytest
import torch
from samples import blobs, images, net, patients, sites

import feduq
from feduq import FeduqError
from feduq.evaluation.local_evaluation import fgsm_attack


def moved(predictor, rows, size):
    """The network's input before and after the attack."""
    read = predictor._model.read(rows[0] if isinstance(rows, tuple) else rows)
    (x,) = predictor._model.sampler.batches(read.x)
    labels = rows[1] if isinstance(rows, tuple) else rows["outcome"].to_numpy()
    return x, fgsm_attack(predictor._model.sampler, predictor._model.schema.task.encode(labels), size)(x, slice(None))


@pytest.mark.parametrize("method", ["global", "global-ensemble", "mc-dropout", "swag", "laplace"])
def test_the_step_follows_the_slope_of_the_whole_predictors_probability(method):
    predictor, (x, y) = feduq.fit(net, sites(60, 60), method=method, rounds=2), blobs(40, seed=5)

    def right(x):
        return predictor.sample(x).mean(0)[np.arange(40), y]

    slopes = np.stack([right(x + step) - right(x - step) for step in 1e-3 * np.eye(4, dtype="f")], 1)
    before, after = moved(predictor, (x, y), 0.3)
    clear = np.abs(slopes) > 2e-5
    assert clear.mean() > 0.5
    np.testing.assert_allclose((after - before).numpy()[clear], -0.3 * np.sign(slopes[clear]), atol=1e-6)


def test_a_saturated_answer_is_attacked_too():
    predictor, (x, y) = feduq.fit("linear", sites(60, 60), rounds=5), blobs(9, spread=0.1)
    before, after = moved(predictor, (x * 5000, y), 100)
    assert predictor.sample(x * 5000).max(2).min() == 1
    assert (after != before).all()


def test_pixels_move_by_a_share_of_their_range_and_stay_in_it():
    predictor, (x, y) = feduq.fit("cnn", images(60), workers=2, rounds=1, width=2), images(10, seed=1)
    (mean,), (std,) = predictor._model.schema.encoder.mean, predictor._model.schema.encoder.std
    before, after = (values * std + mean for values in moved(predictor, (x, y), 0.1))
    assert float((after - before).abs().max()) == pytest.approx(25.5, abs=1e-3)
    assert (float(after.min()), float(after.max())) == pytest.approx((0, 255), abs=1e-3)


def test_in_a_table_only_numbers_and_dates_move():
    predictor = feduq.fit("linear", patients(200), target="outcome", rounds=1, holdout_by="row")
    before, after = moved(predictor, patients(20, 1), 0.5)
    # age, income and its mark for missing, seen with its weekday and month, weight, and three categories
    torch.testing.assert_close(
        (after - before).abs(), torch.tensor([0.5, 0.5, 0, 0.5, 0, 0, 0.5, 0, 0, 0]).expand(20, -1)
    )


def test_an_attack_on_a_regression_makes_the_error_larger():
    x = blobs(300)[0]
    run = feduq.evaluate(feduq.fit("linear", (x, x @ [1.5, -2, 0, 0]), workers=2), (x, x @ [1.5, -2, 0, 0]), fgsm=1)
    assert run["fgsm_rmse"] == pytest.approx(3.5, abs=0.1)


def test_the_attacked_rows_are_one_more_unfamiliar_set(cli, files):
    common = "--test test.npz --ood far.npz --fgsm 1"
    assert cli(f"compare --train train.npz --methods global,swag --rounds 5 {common} --out out")[0] == 0
    assert cli("fit --config out/config.toml --out model")[0] == cli(f"evaluate model {common} --out judged")[0] == 0
    run, again = (json.loads((files / out / "results.json").read_text())["runs"][0] for out in ("out", "judged"))
    assert list(run["ood"]) == ["far", "fgsm"]
    assert again["fgsm_accuracy"] == run["fgsm_accuracy"] < run["accuracy"] - 0.1
    assert "Under FGSM" in (files / "out/report.html").read_text()


def test_a_step_in_bytes_is_refused():
    with pytest.raises(FeduqError, match="from 0 to 1"):
        feduq.compare("linear", images(40), fgsm=8)


def test_a_function_is_not_attacked(tmp_path):
    def uniform(x):
        return np.full((1, len(x), 3), 1 / 3)

    comparison = feduq.compare(net, sites(40, 40), methods=["global"], others={"uniform": uniform}, fgsm=1, rounds=1)
    comparison.save(tmp_path / "out")
    assert [list(run["ood"]) for run in comparison.runs] == [["fgsm"], []]
    with pytest.raises(FeduqError, match="needs gradients"):
        feduq.evaluate(uniform, blobs(9), fgsm=1)
