"""Fit a regression to a pandas DataFrame, and print its summary and predictions."""

import pandas as pd
from sklearn.datasets import load_wine

import newtonjax as nj

wine = load_wine(as_frame=True).frame  # A dataset of 178 Italian wines, included in scikit-learn.
wine["cultivar"] = wine["target"].map({0: "other", 1: "second", 2: "other"})

fit = nj.glm.fit_formula("cultivar ~ alcohol + malic_acid + hue", wine)
print(fit.summary())

new_data = pd.DataFrame({"hue": [1.0, 1.0], "alcohol": [12.0, 13.5], "malic_acid": [2.0, 2.0]})
print("\n", new_data.assign(**fit.predict(new_data, interval=0.95)._asdict()).round(3))
