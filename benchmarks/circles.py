"""scikit-learn's two circles among 20 workers, with default settings. Usage: python benchmarks/circles.py"""

from sklearn.datasets import make_circles

import feduq

if __name__ == "__main__":
    for factor, noise in ((0.5, 0.1), (0.8, 0.05)):
        train, test = (make_circles(2000, factor=factor, noise=noise, random_state=seed) for seed in (0, 1))
        for model in ("kernel", "linear"):
            accuracy = feduq.evaluate(feduq.fit(model, train, workers=20), test)["accuracy"]
            print(f"factor {factor}, noise {noise}, {model}: {accuracy:.2%}")
