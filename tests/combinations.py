"""Seeded random models: steps inside wrappers, over tables of mixed dtypes, gaps and categories.

Each is packed from a part of its training data, and compared with the original on fresh rows.
"""

import warnings
from typing import NamedTuple

import catboost
import imblearn.over_sampling
import imblearn.pipeline
import imblearn.under_sampling
import lightgbm
import numpy as np
import pandas as pd
import xgboost
from scipy import sparse
from sklearn import (
    calibration,
    compose,
    decomposition,
    discriminant_analysis,
    ensemble,
    feature_selection,
    impute,
    linear_model,
    model_selection,
    multiclass,
    naive_bayes,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.feature_extraction import text
from sklearn.pipeline import make_pipeline, make_union

from laya_plugins import LayaError, Runtime, pack

TRAINING_ROWS, FRESH_ROWS = 600, 500
NUMBERS, CATEGORIES = ["a", "b", "amount", "count"], ["city", "tier", "shop"]
CITIES = [
    ["Bonn", "Kiel", "Oslo", "Ulm", "Wels", "NA"],
    ["Köln", "São Paulo", "北京", "Oslo", "Zürich"],
]
WORDS = [
    "refund",
    "card",
    "late",
    "Thanks",
    "broken",
    "café",
    "NAÏVE",
    "order",
    "lost",
    "退款",
    "the",
    "of",
    "not",
    "ok",
    "great",
    "a",
]


class Result(NamedTuple):
    seed: int
    description: str
    refusal: str = ""
    wrong: int = 0
    """Fresh rows with another action or other probabilities, of which `pack` did not warn."""
    rung: str = ""


class Recipe:
    """Draws one table and one model, and keeps the names of what it drew."""

    def __init__(self, seed):
        self.random, self.seed, self.words = np.random.default_rng(seed), seed, []
        self.form = self.pick(
            "form", {name: name for name in ["frame", "array", "sparse", "csv", "typed", "text"]}
        )
        self.classes = self.pick("classes", {"two": 2, "also two": 2, "three": 3})
        self.floats = self.pick(
            "floats", {"64": np.float64, "also 64": np.float64, "32": np.float32}
        )
        self.floats = np.float64 if self.form == "csv" else self.floats
        self.has_gaps = self.form != "sparse" and self.random.random() < 0.5
        self.cities = CITIES[self.random.integers(2)]
        self.words += ["gaps"] * self.has_gaps

    def pick(self, what, choices):
        name = list(choices)[self.random.integers(len(choices))]
        self.words.append(f"{what}={name.removeprefix('also ')}")
        return choices[name]

    def make(self, what, choices):
        return self.pick(what, choices)()

    def table(self, rows, is_fresh):
        random = self.random
        frame = pd.DataFrame(
            {
                "a": random.normal(size=rows),
                "b": random.normal(5, 3, rows).round(1),
                "amount": random.lognormal(3, 1, rows) * (random.random(rows) < 0.8),
                "count": random.poisson(2, rows),
                "city": random.choice([*self.cities, *["Atlantis"] * is_fresh], rows),
                "tier": random.choice(["gold", "plain", "rare"], rows, p=[0.3, 0.67, 0.03]),
                "shop": random.choice([1, 2, 3, 5, 8, 13, *[21] * is_fresh], rows),
                "note": [" ".join(random.choice(WORDS, n)) for n in random.integers(0, 9, rows)],
            }
        ).astype(dict.fromkeys(NUMBERS[:3], self.floats))
        signal = frame["a"] + (frame["amount"] > 25) - frame["count"] / 3 + (frame["b"] - 5) / 4
        signal += 1.5 * (frame["city"] == "Oslo") - 1.0 * frame["shop"].isin([2, 8])
        signal += frame["note"].str.contains("refund") + random.normal(0, 0.7, rows)
        labels = np.digitize(signal, [0.3] if self.classes == 2 else [-0.7, 0.7])
        for name in ["a", "amount", "city"] * self.has_gaps:
            frame[name] = frame[name].mask(random.random(rows) < 0.15)
        return frame, labels

    def shaped(self, frame):
        """As the model is given it."""
        if self.form == "array":
            return frame[NUMBERS].to_numpy(self.floats)
        if self.form == "sparse":
            return sparse.csr_matrix(frame[NUMBERS].to_numpy(self.floats).clip(0))
        if self.form == "typed":  # a value that training did not have is missing, as pandas has it
            known = {
                "city": self.cities,
                "tier": ["gold", "plain", "rare"],
                "shop": [1, 2, 3, 5, 8, 13],
            }
            typed = {n: frame[n].astype("category").cat.set_categories(v) for n, v in known.items()}
            return frame[NUMBERS + CATEGORIES].assign(**typed)
        return frame if self.form == "text" else frame[NUMBERS + CATEGORIES]

    def model(self):
        if self.form == "typed":
            return self.wrapped(self.of_categories, takes_frames=True)
        if self.form in ("frame", "csv") and not self.has_gaps and self.random.random() < 0.3:
            return self.wrapped(self.catboost_of_strings, takes_frames=True)
        if self.form != "sparse" and self.random.random() < 0.4:
            return self.wrapped(lambda: self.pipeline(self.estimator()), takes_frames=True)
        return self.pipeline(self.wrapped(self.estimator, takes_frames=False))

    def pipeline(self, last):
        if self.form == "sparse":
            scaler = self.pick("scaler", {"none": None, "max": preprocessing.MaxAbsScaler()})
            return make_pipeline(scaler, last) if scaler else last
        steps = [self.numbers()] if self.form == "array" else [self.columns()]
        steps += self.make(
            "then",
            {
                "nothing": list,
                "also nothing": list,
                "select": lambda: [feature_selection.SelectKBest(k=4)],
                "svd": lambda: [decomposition.TruncatedSVD(3, random_state=0)],
                "smote": lambda: [imblearn.over_sampling.SMOTE(random_state=0)],
                "undersample": lambda: [imblearn.under_sampling.RandomUnderSampler(random_state=0)],
            },
        )
        steps = [inner for step in steps for _, inner in getattr(step, "steps", [("", step)])]
        return imblearn.pipeline.make_pipeline(*steps, last)

    def numbers(self):
        p = preprocessing
        imputer = self.make(
            "imputer",
            {
                "mean": impute.SimpleImputer,
                "median": lambda: impute.SimpleImputer(strategy="median", add_indicator=True),
                "constant": lambda: impute.SimpleImputer(strategy="constant", fill_value=0),
            },
        )
        scaler = self.make(
            "scaler",
            {
                "standard": p.StandardScaler,
                "also standard": p.StandardScaler,
                "minmax": p.MinMaxScaler,
                "robust": p.RobustScaler,
                "log1p": lambda: make_union(p.FunctionTransformer(), _log_of_size()),
                "arcsinh": lambda: p.FunctionTransformer(np.arcsinh),
                "power": p.PowerTransformer,
                "quantile": lambda: p.QuantileTransformer(n_quantiles=50),
                "normal": lambda: p.QuantileTransformer(
                    n_quantiles=50, output_distribution="normal"
                ),
                "bins": lambda: p.KBinsDiscretizer(4, encode="onehot-dense", strategy="uniform"),
                "polynomial": lambda: make_union(p.PolynomialFeatures(2), p.StandardScaler()),
                "pca": lambda: decomposition.PCA(3, whiten=True),
            },
        )
        return make_pipeline(imputer, scaler)

    def columns(self):
        p, unknown = preprocessing, {"handle_unknown": "use_encoded_value", "unknown_value": -1}
        encoder = self.make(
            "encoder",
            {
                "one-hot": lambda: p.OneHotEncoder(handle_unknown="ignore"),
                "infrequent": lambda: p.OneHotEncoder(
                    handle_unknown="infrequent_if_exist", min_frequency=30, drop="first"
                ),
                "ordinal": lambda: p.OrdinalEncoder(**unknown, encoded_missing_value=-2),
                "target": p.TargetEncoder,
                "imputed": lambda: make_pipeline(
                    impute.SimpleImputer(strategy="most_frequent"),
                    p.OneHotEncoder(handle_unknown="ignore", sparse_output=False),
                ),
            },
        )
        parts = [(self.numbers(), NUMBERS), (encoder, CATEGORIES)]
        if self.form == "text":
            parts.append((self.vectorizer(), "note"))
        keeps_sparse = self.random.random() < 0.3
        self.words += ["kept sparse"] * keeps_sparse
        return compose.make_column_transformer(*parts, sparse_threshold=float(keeps_sparse))

    def vectorizer(self):
        return self.make(
            "text",
            {
                "tf-idf": text.TfidfVectorizer,
                "bigrams": lambda: text.TfidfVectorizer(
                    ngram_range=(1, 2), sublinear_tf=True, stop_words="english", max_features=60
                ),
                "characters": lambda: text.TfidfVectorizer(
                    analyzer="char_wb", ngram_range=(2, 4), strip_accents="unicode", max_features=80
                ),
                "counts": lambda: text.CountVectorizer(binary=True, lowercase=False),
            },
        )

    def of_categories(self):
        lgbm = {"n_estimators": 12, "verbose": -1, "min_data_per_group": 5, "n_jobs": 1}
        xgb = {"n_estimators": 12, "enable_categorical": True, "n_jobs": 1}
        return self.make(
            "model",
            {
                "xgboost": lambda: xgboost.XGBClassifier(**xgb),
                "dart": lambda: xgboost.XGBClassifier(**xgb, booster="dart", max_cat_to_onehot=9),
                "lightgbm": lambda: lightgbm.LGBMClassifier(**lgbm),
                "histograms": lambda: ensemble.HistGradientBoostingClassifier(max_iter=12),
            },
        )

    def catboost_of_strings(self):
        policy = self.pick("growth", {name: name for name in ("SymmetricTree", "Depthwise")})
        self.words.append("model=catboost")
        return _catboost(cat_features=CATEGORIES, grow_policy=policy, max_ctr_complexity=3)

    def estimator(self):
        seed, lgbm = {"random_state": self.seed}, {"n_estimators": 12, "verbose": -1, "n_jobs": 1}
        return self.make(
            "model",
            {
                "logistic": linear_model.LogisticRegression,
                "huber": lambda: linear_model.SGDClassifier(loss="modified_huber", **seed),
                "linear-svc": svm.LinearSVC,
                "ridge": linear_model.RidgeClassifier,
                "svc": lambda: svm.SVC(**seed),
                "lda": discriminant_analysis.LinearDiscriminantAnalysis,
                "bayes": naive_bayes.BernoulliNB,
                "mlp": lambda: neural_network.MLPClassifier(8, max_iter=30, **seed),
                "tree": lambda: tree.DecisionTreeClassifier(max_depth=6, **seed),
                "forest": lambda: ensemble.RandomForestClassifier(10, **seed),
                "extra-trees": lambda: ensemble.ExtraTreesClassifier(8, max_depth=7, **seed),
                "boosting": lambda: ensemble.GradientBoostingClassifier(n_estimators=10, **seed),
                "adaboost": lambda: ensemble.AdaBoostClassifier(n_estimators=12, **seed),
                "histograms": lambda: ensemble.HistGradientBoostingClassifier(max_iter=12),
                "xgboost": lambda: xgboost.XGBClassifier(n_estimators=12, n_jobs=1),
                "xgboost-missing": lambda: xgboost.XGBClassifier(
                    n_estimators=9, missing=0, n_jobs=1
                ),
                "lightgbm": lambda: lightgbm.LGBMClassifier(**lgbm),
                "lightgbm-zeros": lambda: lightgbm.LGBMClassifier(**lgbm, zero_as_missing=True),
                "lightgbm-linear": lambda: lightgbm.LGBMClassifier(**lgbm, linear_tree=True),
                "catboost": _catboost,
            },
        )

    def wrapped(self, inner, takes_frames, depth=0):
        def part():
            is_nested = not depth and self.random.random() < 0.15
            return self.wrapped(inner, takes_frames, depth + 1) if is_nested else inner()

        calibrated, two = calibration.CalibratedClassifierCV, lambda: [("a", part()), ("b", part())]
        choices = {
            "none": inner,
            "also none": inner,
            "sigmoid": lambda: calibrated(part(), cv=2),
            "isotonic": lambda: calibrated(part(), cv=3, method="isotonic"),
            "soft-vote": lambda: ensemble.VotingClassifier(two(), voting="soft", weights=[2, 1]),
            "hard-vote": lambda: ensemble.VotingClassifier([*two(), ("c", part())]),
            "stack": lambda: ensemble.StackingClassifier(two(), cv=2),
            "tree-stack": lambda: ensemble.StackingClassifier(
                two(), ensemble.RandomForestClassifier(5, max_depth=3, random_state=0), cv=2
            ),
            "one-vs-rest": lambda: multiclass.OneVsRestClassifier(part()),
            "search": lambda: model_selection.GridSearchCV(part(), {}, cv=2),
        }
        if not takes_frames:
            choices["bagging"] = lambda: ensemble.BaggingClassifier(
                part(), 3, max_features=0.8, random_state=0
            )
        if self.classes == 2:
            choices["tuned"] = lambda: model_selection.TunedThresholdClassifierCV(part(), cv=2)
            choices["fixed"] = lambda: model_selection.FixedThresholdClassifier(
                part(), threshold=0.3, pos_label=int(self.random.integers(2))
            )
        return self.make("wrapper", choices)


def _log_of_size():
    functions = np.abs, np.log1p
    return make_pipeline(*map(preprocessing.FunctionTransformer, functions))


class ClonableCatBoost(catboost.CatBoostClassifier):
    """scikit-learn cannot clone one that has `cat_features`, as every wrapper must."""

    def __sklearn_clone__(self):
        return type(self)(**self.get_params())


def _catboost(**keys):
    quiet = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    return ClonableCatBoost(iterations=20, depth=4, **quiet, **keys)


def differing(runtime, model, inputs, records=None, tolerance=1e-4):
    """For each row: whether a bundle's action or probabilities are not the original's."""
    if records is None:
        records = inputs.toarray() if sparse.issparse(inputs) else inputs
    decisions = runtime.decide_many(records, errors="keep")
    wrong = np.array(decisions.actions) != np.ravel(model.predict(inputs)).astype(str)
    if hasattr(model, "predict_proba"):
        gaps = np.abs(decisions.probabilities - model.predict_proba(inputs))
        wrong |= ~(gaps <= tolerance).all(axis=1)
    return wrong


def trial(seed, folder, warnings_so_far):
    """The result for one seed, or `None` if its libraries cannot fit or call that combination."""
    np.random.seed(seed)  # which the steps without a random_state draw from
    recipe = Recipe(seed)
    frame, labels = recipe.table(TRAINING_ROWS, is_fresh=False)
    fresh, _ = recipe.table(FRESH_ROWS, is_fresh=True)
    model, inputs = recipe.model(), recipe.shaped(fresh)
    with warnings.catch_warnings(action="ignore"):
        try:
            model.fit(recipe.shaped(frame), labels).predict(inputs)
        except Exception:
            return None
        sample = recipe.shaped(frame[: recipe.pick("sample", {"all": None, "part": 60})])
        if recipe.form == "csv":
            sample.to_csv(folder / "sample.csv", index=False)
            sample = folder / "sample.csv"
        description = " ".join(recipe.words)
        try:
            out = pack(model, data=sample, out=folder / "bundle")
        except LayaError as error:
            return Result(seed, description, refusal=str(error))
        with Runtime.load(out) as runtime:
            records = fresh if recipe.form == "typed" else None
            wrong = differing(runtime, model, inputs, records, tolerance=1e-3)
            if any("follows the probabilities" in line for line in warnings_so_far()):
                best = model.classes_[model.predict_proba(inputs).argmax(axis=1)]
                wrong &= best == np.ravel(model.predict(inputs))
            rung = next(name for name, state in runtime.rungs.items() if state == "up")
    return Result(seed, description, wrong=int(wrong.sum()), rung=rung)
