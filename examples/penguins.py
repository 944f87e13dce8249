"""Hide a fifth of a table's values, and fill them in four ways.

The Palmer penguins are by Horst, Hill and Gorman (2020): pass the path of penguins.csv.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer

import ppl_vae as pv
from ppl_vae.models import TabularVAE


def made_up(rows: int = 200) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    species = rng.choice(["small", "medium", "large"], rows)
    size = 2 * (species == "medium") + 4 * (species == "large") + rng.normal(0, 0.5, rows)
    noise = rng.normal(size=(2, rows))
    lengths = {"mass": 3000 + 500 * size + 100 * noise[0], "flipper": 180 + 8 * size + noise[1]}
    return pd.DataFrame({"species": species, **lengths})


def by_mean_and_mode(table: pd.DataFrame) -> pd.DataFrame:
    return table.fillna(table.mean(numeric_only=True)).fillna(table.mode().iloc[0])


def by_iterative_imputer(table: pd.DataFrame, estimator: object = None) -> pd.DataFrame:
    """On standardized numbers, and indicators of all classes but one.

    With all of them, each indicator would follow from the others, and never leave its first guess.
    """
    numbers, classes = table.select_dtypes("number"), table.select_dtypes(exclude="number")
    parts = {"numbers": (numbers - numbers.mean()) / numbers.std()}
    for name, column in classes.items():
        parts[name] = pd.get_dummies(column, dtype=float).mask(column.isna(), axis=0).iloc[:, 1:]
    wide = pd.concat(parts, axis=1)
    with warnings.catch_warnings(action="ignore"):  # trees never meet its test of convergence
        wide[:] = IterativeImputer(estimator, random_state=0).fit_transform(wide.to_numpy())
    filled = wide["numbers"] * numbers.std() + numbers.mean()
    for name, column in classes.items():
        first = {column.dropna().min(): 1 - wide[name].sum(axis=1)}
        filled[name] = wide[name].assign(**first).idxmax(axis=1)
    return filled


def by_vae(table: pd.DataFrame, epochs: int, backend: str, seed: int) -> pd.DataFrame:
    vae = TabularVAE.from_frame(table, backend=backend, seed=seed)
    pv.fit(vae, table, epochs=epochs, progress=False)
    return vae.impute(table)


def errors(filled: pd.DataFrame, truth: pd.DataFrame, hidden: pd.DataFrame) -> dict[str, float]:
    numbers = truth.select_dtypes("number")
    classes = truth.columns.difference(numbers.columns)
    squares = ((filled[numbers.columns] - numbers) / numbers.std()) ** 2
    wrong = filled[classes] != truth[classes]
    return {
        "RMSE in standard deviations": squares.to_numpy()[hidden[numbers.columns]].mean() ** 0.5,
        "share of wrong classes": wrong.to_numpy()[hidden[classes]].mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?")
    parser.add_argument("--backend", default="pyro")
    parser.add_argument("--epochs", type=int, default=300)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="a short run on made-up data")
    args = parser.parse_args()
    if not (args.csv or args.quick):
        parser.error("give the path of a CSV file, or --quick")

    truth, results = pd.read_csv(args.csv) if args.csv else made_up(), []
    trees = ExtraTreesRegressor(5 if args.quick else 50, min_samples_leaf=3, random_state=0)
    for seed in range(1 if args.quick else args.repeats):
        hidden = truth.notna() & (np.random.default_rng(seed).random(truth.shape) < 0.2)
        table = truth.mask(hidden)
        filled = {
            "mean and mode": by_mean_and_mode(table),
            "IterativeImputer": by_iterative_imputer(table),
            "the same, with trees": by_iterative_imputer(table, trees),
            "TabularVAE": by_vae(table, 100 if args.quick else args.epochs, args.backend, seed),
        }
        results.append(pd.DataFrame({k: errors(x, truth, hidden) for k, x in filled.items()}).T)
    by_method = pd.concat(results).groupby(level=0, sort=False)
    print(by_method.agg(["mean", "sem"]).round(3).to_string())


if __name__ == "__main__":
    main()
