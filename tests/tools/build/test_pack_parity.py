"""Packs common models, and compares each bundle with its model on rows outside the sample."""

import itertools
import re

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from imblearn.ensemble import BalancedBaggingClassifier
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import make_pipeline as make_sampling_pipeline
from scipy import sparse
from sklearn import ensemble, linear_model, model_selection, naive_bayes, preprocessing, svm
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer, TfidfVectorizer
from sklearn.feature_selection import RFE, SelectKBest, chi2
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.multiclass import OneVsOneClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline, make_union

from laya_plugins import LayaError, Runtime, pack
from tests import combinations
from tests.combinations import differing

pytestmark = pytest.mark.filterwarnings("ignore")

NUMBERS = ["a", "b", "c", "d"]
CITIES = ["Bonn", "Kiel", "Oslo", "Ulm", "Wels", "Zug"]
TREES = {"n_estimators": 25, "random_state": 0}
LIGHTGBM = TREES | {"verbose": -1, "min_data_per_group": 5}
CATBOOST = {"iterations": 250, "depth": 4, "verbose": 0, "allow_writing_files": False}


def table(cities=CITIES, gaps=0.0, classes=2):
    """Return 1,500 training rows, their labels, and 500 fresh rows. `gaps` is the missing share."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(2000, 4)), columns=NUMBERS)
    frame["city"] = random.choice(np.array(cities, object), 2000)
    effects = dict(zip(cities, itertools.cycle([1.5, -1.5, 0, 0.7, -0.5])))
    signal = frame["a"] + frame["b"] * frame["c"] + frame["city"].map(effects)
    signal += random.normal(size=2000)
    labels = np.digitize(signal, [0.8] if classes == 2 else [-0.8, 0.8])
    frame[NUMBERS] = frame[NUMBERS].mask(random.random((2000, 4)) < gaps)
    frame = frame.infer_objects()
    return frame[:1500], labels[:1500], frame[1500:].reset_index(drop=True)


def typed(frame, categories, ordered=False):
    """Return `frame` with `city` in pandas' `category` dtype."""
    city = frame["city"].astype("category").cat.set_categories(categories, ordered=ordered)
    return frame.assign(city=city)


def encoded(*steps):
    """Return a pipeline that one-hot encodes `city` and then runs `steps`."""
    one_hot = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    columns = make_column_transformer((one_hot, ["city"]), remainder="passthrough")
    return make_sampling_pipeline(columns, *steps)


@pytest.fixture
def packed(tmp_path):
    numbers = itertools.count()
    return lambda model, sample, **options: Runtime.load(
        pack(model, data=sample, out=tmp_path / f"m{next(numbers)}", **options)
    )


def assert_same(runtime, model, model_input, records=None, rung=None):
    assert differing(runtime, model, model_input, records).sum() == 0
    assert rung is None or runtime.rungs[rung] == "up"


@pytest.mark.parametrize("columns", [4, 300], ids=["numbers", "vector"])
def test_xgboost_takes_the_zeros_of_a_sparse_matrix_as_missing(packed, columns):
    random = np.random.default_rng(0)
    x = random.normal(size=(2000, columns)).astype("f4") * (random.random((2000, columns)) < 0.3)
    y, x = x[:, 0] + (x[:, 1] == 0) > 0.5, sparse.csr_matrix(x)
    model = xgboost.XGBClassifier(**TREES).fit(x[:1500], y[:1500].astype(int))
    assert (model.predict(x[1500:]) != model.predict(x[1500:].toarray())).any()
    assert_same(packed(model, x[:1500]), model, x[1500:], rung="compiled")


@pytest.mark.parametrize("order", [sorted, list])
def test_xgboost_with_categories_that_are_not_ascii(packed, order):
    cities = order(["Köln", "Orléans", "São Paulo", "Zürich", "北京", "Oslo"])
    frame, y, fresh = table(cities)
    model = xgboost.XGBClassifier(**TREES, enable_categorical=True).fit(typed(frame, cities), y)
    assert_same(packed(model, typed(frame, cities)), model, typed(fresh, cities), fresh)
    if order is sorted:
        assert_same(packed(model, frame), model, typed(fresh, cities), fresh)
    with pytest.raises(LayaError, match="does not have exactly its 6"):
        packed(model, frame[frame["city"] != "Köln"])


@pytest.mark.parametrize(
    "model",
    [
        model_selection.TunedThresholdClassifierCV(
            encoded(ensemble.RandomForestClassifier(**TREES)), cv=2
        ),
        # Ten trees' votes fall on these thresholds exactly.
        model_selection.FixedThresholdClassifier(
            encoded(ensemble.RandomForestClassifier(10, random_state=0)), threshold=0.7
        ),
        model_selection.FixedThresholdClassifier(
            encoded(ensemble.RandomForestClassifier(10, random_state=0)), threshold=0.7, pos_label=0
        ),
        model_selection.FixedThresholdClassifier(
            encoded(linear_model.LogisticRegression()),
            threshold=-1,
            response_method="decision_function",
        ),
        encoded(model_selection.TunedThresholdClassifierCV(svm.LinearSVC(), cv=2)),
    ],
    ids=["tuned", "fixed", "first-class", "margin", "no-probabilities"],
)
def test_a_models_own_threshold(packed, model):
    frame, y, fresh = table()
    runtime = packed(model.fit(frame, y), frame)
    assert_same(runtime, model, fresh)
    best = runtime.decide_many(fresh).probabilities.argmax(axis=1)
    assert (best != model.predict(fresh)).any()


def test_lightgbm_with_an_ordered_category_and_missing_or_unknown_values(packed):
    frame, y, fresh = table()
    frame = frame.assign(city=frame["city"].mask((y == 1) & (np.arange(1500) % 3 == 0)))
    model = lightgbm.LGBMClassifier(**LIGHTGBM).fit(typed(frame, CITIES[::-1], True), y)
    fresh = fresh.assign(city="Atlantis")
    for sample in (frame, typed(frame, CITIES[::-1], True)):
        assert_same(packed(model, sample), model, fresh.astype({"city": "category"}), fresh)


def test_lightgbm_with_a_coded_column_and_an_ordered_category_of_integers(packed):
    sizes = [10, 20, 30, 40, 50, 60]
    frame, y, fresh = table(sizes)
    frame, fresh = (rows.assign(shop=(rows["a"] * 2).abs().astype(int)) for rows in (frame, fresh))
    model = lightgbm.LGBMClassifier(**LIGHTGBM)
    model.fit(typed(frame, sizes, True), y, categorical_feature=["shop"])
    assert_same(packed(model, frame), model, typed(fresh, sizes, True), fresh)


def test_lightgbm_is_refused_where_two_columns_could_be_its_category(packed):
    frame, y, _ = table([1, 2, 3, 4, 5])
    frame = frame.assign(rating=np.arange(1500) % 4 + 1)
    model = lightgbm.LGBMClassifier(**LIGHTGBM).fit(typed(frame, [1, 2, 3, 4, 5], True), y)
    with pytest.raises(LayaError, match="cannot tell for certain"):
        packed(model, frame)


def test_xgboost_dart_with_categories_that_the_sample_holds_as_integers(packed):
    values = [1, 2, 3, 5, 8, 13]
    frame, y, fresh = table(values)
    model = xgboost.XGBClassifier(**TREES, booster="dart", rate_drop=0.1, enable_categorical=True)
    model.fit(typed(frame, values), y)
    assert_same(packed(model, frame), model, typed(fresh, values), fresh)


def test_after_early_stopping_a_booster_uses_every_tree_and_an_estimator_the_best(packed, tmp_path):
    frame, y, fresh = (rows[NUMBERS] if rows.ndim > 1 else rows for rows in table())
    model = xgboost.XGBClassifier(n_estimators=99, learning_rate=0.9, early_stopping_rounds=20)
    model.fit(frame[:1000], y[:1000], eval_set=[(frame[1000:], y[1000:])], verbose=False)
    booster = model.get_booster()
    booster_scores = booster.predict(xgboost.DMatrix(fresh))
    assert np.abs(booster_scores - model.predict_proba(fresh)[:, 1]).max() > 0.1
    model.save_model(tmp_path / "estimator.json")
    booster.save_model(tmp_path / "booster.json")
    for source in (model, tmp_path / "estimator.json"):
        assert_same(packed(source, frame), model, fresh)
    for source in (booster, tmp_path / "booster.json"):
        served = packed(source, frame).decide_many(fresh).probabilities[:, 1]
        np.testing.assert_allclose(served, booster_scores, atol=1e-5)


@pytest.mark.parametrize("class_weight", ["balanced", None])
def test_an_svc_whose_predict_disagrees_with_its_probabilities(packed, logged, class_weight):
    frame, y, fresh = table()
    model = encoded(svm.SVC(probability=True, class_weight=class_weight, random_state=0))
    model.fit(frame, y)
    count = (model.predict(frame) != model.predict_proba(frame).argmax(axis=1)).sum()
    assert_same(packed(model, frame), model, fresh)
    assert f"its own probabilities on {count} of 1,500 records" in logged()[0]
    assert "the bundle follows predict" in logged()[0]


def test_a_three_class_svc_bundle_follows_the_probabilities_and_warns(packed, logged):
    frame, y, fresh = table(classes=3)
    model = encoded(svm.SVC(probability=True, class_weight="balanced", random_state=0))
    decisions = packed(model.fit(frame, y), frame).decide_many(fresh)
    np.testing.assert_allclose(decisions.probabilities, model.predict_proba(fresh), atol=1e-3)
    count = (model.predict(frame) != model.predict_proba(frame).argmax(axis=1)).sum()
    assert f"on {count} of 1,500 records; the bundle follows the probabilities" in logged()[0]


@pytest.mark.parametrize("method", ["sigmoid", "isotonic", "temperature"])
@pytest.mark.parametrize("classes", [2, 3])
def test_a_calibrated_forest_with_missing_values(packed, method, classes):
    frame, y, fresh = table(gaps=0.2, classes=classes)
    model = CalibratedClassifierCV(encoded(ensemble.RandomForestClassifier(**TREES)), method=method)
    assert_same(packed(model.fit(frame, y), frame), model, fresh, rung="compiled")


@pytest.mark.parametrize("with_gaps", [False, True])
def test_an_empty_string_as_a_category(packed, with_gaps):
    cities = ["", *CITIES[:4]]
    frame, y, fresh = table(cities + [None] * with_gaps)
    model = lightgbm.LGBMClassifier(**LIGHTGBM).fit(typed(frame, cities), y)
    assert_same(packed(model, typed(frame, cities)), model, typed(fresh, cities), fresh)


def test_values_that_a_bundle_would_take_for_known_ones_stay_unknown(packed):
    frame, y, fresh = table()
    model = encoded(linear_model.LogisticRegression()).fit(frame, y)
    frame, fresh = (rows.replace({"Bonn": "bonn", "Kiel": " "}) for rows in (frame, fresh))
    assert_same(packed(model, frame), model, fresh)


def forest():
    return ensemble.RandomForestClassifier(**TREES)


WITH_TREES = {
    "isotonic": CalibratedClassifierCV(encoded(xgboost.XGBClassifier(**TREES)), method="isotonic"),
    "soft-voting": encoded(
        ensemble.VotingClassifier(
            [("x", xgboost.XGBClassifier(**TREES)), ("f", forest())], voting="soft"
        )
    ),
    "stacking": encoded(
        ensemble.StackingClassifier(
            [("f", forest()), ("l", svm.LinearSVC())], cv=2, passthrough=True
        )
    ),
    "histograms": ensemble.HistGradientBoostingClassifier(
        max_iter=25, categorical_features=["city"]
    ),
    "smote": encoded(SMOTE(random_state=0), forest()),
    "balanced-bagging": encoded(BalancedBaggingClassifier(random_state=0)),
    "log1p": encoded(
        *map(preprocessing.FunctionTransformer, (np.abs, np.log1p)), xgboost.XGBClassifier(**TREES)
    ),
    "zero-as-missing": encoded(lightgbm.LGBMClassifier(**LIGHTGBM, zero_as_missing=True)),
    "linear-trees": encoded(lightgbm.LGBMClassifier(**LIGHTGBM, linear_tree=True)),
    "another-missing": encoded(xgboost.XGBClassifier(**TREES, missing=0)),
    "catboost": catboost.CatBoostClassifier(**CATBOOST, cat_features=["city"]),
    "elimination": encoded(RFE(forest(), n_features_to_select=6, step=2)),
    "one-vs-one": encoded(OneVsOneClassifier(forest())),
}
WITHOUT_TREES = {
    "linear-svc": encoded(svm.LinearSVC()),
    "ridge": encoded(linear_model.RidgeClassifierCV()),
    "perceptron": encoded(linear_model.Perceptron()),
    "polynomial-svc": encoded(svm.SVC(kernel="poly")),
    "gaussian-bayes": encoded(naive_bayes.GaussianNB()),
    "quadratic": encoded(QuadraticDiscriminantAnalysis(reg_param=0.1)),
    "neighbours": encoded(KNeighborsClassifier()),
    "linear-booster": encoded(xgboost.XGBClassifier(n_estimators=9, booster="gblinear")),
}


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("name", WITH_TREES | WITHOUT_TREES)
def test_the_bundle_matches_the_original_and_trees_are_compiled(packed, name, classes):
    frame, y, fresh = table(classes=classes)
    model = (WITH_TREES | WITHOUT_TREES)[name]
    model = model.copy() if name == "catboost" else model
    fresh.loc[::9, "city"], fresh.loc[::7, "a"] = "Atlantis", 0.0
    runtime = packed(model.fit(frame, y), frame[:300])
    assert_same(runtime, model, fresh, rung="compiled" if name in WITH_TREES else "cpu")


def test_a_frozen_model_under_calibration(packed):
    frame, y, fresh = table()
    frozen = FrozenEstimator(encoded(xgboost.XGBClassifier(**TREES)).fit(frame[:900], y[:900]))
    model = CalibratedClassifierCV(frozen, method="isotonic").fit(frame[900:], y[900:])
    assert_same(packed(model, frame), model, fresh, rung="compiled")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"grow_policy": "Lossguide"},
        {"one_hot_max_size": 8, "nan_mode": "Max"},
        {
            "simple_ctr": ["Buckets", "BinarizedTargetMeanValue", "Counter"],
            "ctr_leaf_count_limit": 9,
        },
    ],
    ids=lambda options: next(iter(options), "default"),
)
def test_catboost_knows_the_categories_that_its_sample_lacks(packed, tmp_path, options):
    frame, y, fresh = table(["北京", "", "NA", "x" * 70, "Köln", "a b"], gaps=0.1)
    for rows in (frame := frame.copy(), fresh):
        rows["shop"] = (rows["a"].fillna(0) * 20).astype(int)
        rows["seller"] = [f"s{number:.0f}" for number in rows["d"].fillna(0) * 30]
    model = catboost.CatBoostClassifier(
        **CATBOOST, **options, cat_features=["city", "shop", "seller"]
    )
    model.fit(frame, np.where(y, "block", "allow")).save_model(tmp_path / "model.cbm")
    frame[:40].to_csv(tmp_path / "sample.csv", index=False)
    runtime = packed(tmp_path / "model.cbm", tmp_path / "sample.csv")
    assert_same(runtime, model, fresh, rung="compiled")
    assert sum("unlisted:seller" in d.flags for d in runtime.decide_many(fresh)) > 100


def test_catboost_after_an_imputer_and_with_its_own_threshold(packed):
    frame, y, fresh = table([*CITIES, None])
    fill = SimpleImputer(strategy="constant", fill_value="unknown")
    columns = make_column_transformer((fill, ["city"]), remainder="passthrough")
    model = make_pipeline(columns, catboost.CatBoostClassifier(**CATBOOST, cat_features=[0]))
    model.fit(frame, y)[-1].set_probability_threshold(0.3)
    assert_same(packed(model, frame), model, fresh)


@pytest.mark.parametrize(
    "model",
    [
        catboost.CatBoostRegressor(**CATBOOST, loss_function="Poisson"),
        xgboost.XGBRegressor(**TREES, objective="survival:cox"),
        lightgbm.LGBMRegressor(**LIGHTGBM, reg_sqrt=True),
        linear_model.PoissonRegressor(),
        ensemble.AdaBoostRegressor(random_state=0),
        TransformedTargetRegressor(linear_model.Ridge(), func=np.log1p, inverse_func=np.expm1),
        ensemble.StackingRegressor([("b", ensemble.BaggingRegressor()), ("s", svm.SVR())], cv=2),
    ],
    ids=lambda model: type(model).__name__,
)
def test_regressor_scores_match(packed, model):
    frame, y, fresh = table()
    model.fit(frame[NUMBERS], y + np.abs(frame["a"]))
    served = packed(model, frame).decide_many(fresh).probabilities[:, 0]
    np.testing.assert_allclose(served, model.predict(fresh[NUMBERS]), rtol=1e-4, atol=1e-6)


def test_xgboost_with_a_hinge_objective(packed):
    frame, y, fresh = table()
    model = encoded(xgboost.XGBClassifier(**TREES, objective="binary:hinge")).fit(frame, y)
    assert_same(packed(model, frame), model, fresh)


def texts(count, seed):
    random = np.random.default_rng(seed)
    words = [*combinations.WORDS, "it's", "x_y", "İSTANBUL", "ﬁn", "é", "１２", "\t\n", "😀"]
    sentences = [" ".join(random.choice(words, n)) for n in random.integers(0, 14, count)]
    return sentences, [("refund" in text) + ("late" in text) for text in sentences]


@pytest.mark.parametrize(
    "steps",
    [
        [TfidfVectorizer(), linear_model.LogisticRegression()],
        [TfidfVectorizer(ngram_range=(2, 3), stop_words="english", norm="l1"), svm.LinearSVC()],
        [TfidfVectorizer(analyzer="char", ngram_range=(1, 3), dtype=np.float32), forest()],
        [
            CountVectorizer(strip_accents="ascii", token_pattern=r"(\S)\S*"),
            naive_bayes.MultinomialNB(),
        ],
        [TfidfVectorizer(), naive_bayes.BernoulliNB()],
        [CountVectorizer(), SelectKBest(chi2, k=9), TfidfTransformer(), svm.SVC()],
        [CountVectorizer(), TfidfTransformer(sublinear_tf=True), xgboost.XGBClassifier(**TREES)],
        [
            make_union(
                TfidfVectorizer(binary=True, use_idf=False),
                TfidfVectorizer(analyzer="char_wb", ngram_range=(4, 6), strip_accents="unicode"),
            ),
            SelectKBest(chi2, k=60),
            linear_model.SGDClassifier(loss="log_loss", random_state=0),
        ],
        [CalibratedClassifierCV(make_pipeline(TfidfVectorizer(min_df=90), svm.LinearSVC()), cv=3)],
    ],
    ids=lambda steps: type(steps[-1]).__name__,
)
def test_vectorisers_over_raw_text(packed, steps):
    (sample, labels), (fresh, _) = texts(1500, 0), texts(500, 1)
    model = make_pipeline(*steps).fit(sample, labels)
    assert_same(packed(model, sample[:200]), model, fresh, [{"text": text} for text in fresh])


@pytest.mark.parametrize("seed", range(24))
def test_generated_combinations_are_right_or_refused(seed, tmp_path, logged):
    trials = (combinations.trial(seed + 24 * n, tmp_path, logged) for n in itertools.count())
    result = next(filter(None, trials))
    assert result.wrong == 0, result.description
    assert not result.refusal or "after PCA or a like step" in result.refusal, result.refusal


def test_libsvms_probabilities_at_every_margin(packed):
    x = np.random.default_rng(0).normal(size=(300, 1))
    model = svm.SVC(kernel="linear", probability=True, random_state=0).fit(x, 1 * (x[:, 0] > 0.2))
    assert_same(packed(model, x), model, np.linspace(-4, 4, 20_001)[:, None])


def test_a_model_that_takes_only_positive_numbers(packed):
    x = np.random.default_rng(0).lognormal(size=(500, 30))
    steps = preprocessing.FunctionTransformer(np.log), linear_model.LogisticRegression()
    model = make_pipeline(*steps).fit(x[:250], 1 * (x[:250, 0] > 1))
    assert_same(packed(model, x[:250]), model, x[250:])


class LowThreshold(linear_model.LogisticRegression):
    def predict(self, x):
        return 1 * (self.predict_proba(x)[:, 1] >= 0.3)


class LowThresholdWithoutProbabilities(svm.LinearSVC):
    def predict(self, x):
        return 1 * (self.decision_function(x) >= -0.3)


def test_a_threshold_in_the_users_own_predict(packed, logged):
    frame, y, _ = table()
    packed(LowThreshold().fit(frame[NUMBERS], y), frame)
    assert re.search(r"a threshold between 0\.29\d+ and 0\.30\d*: set model.threshold", logged()[0])
    with pytest.raises(LayaError, match="the bundle differs"):
        packed(LowThresholdWithoutProbabilities().fit(frame[NUMBERS], y), frame)


@pytest.mark.parametrize(
    "model",
    [
        lightgbm.LGBMClassifier(**LIGHTGBM, objective="multiclassova"),
        catboost.CatBoostClassifier(**CATBOOST, loss_function="MultiClassOneVsAll"),
    ],
    ids=lambda model: type(model).__name__,
)
def test_probabilities_that_do_not_add_up_to_one(packed, model):
    frame, y, fresh = table(classes=3)
    assert_same(packed(model.fit(frame[NUMBERS], y), frame), model, fresh[NUMBERS])


@pytest.mark.parametrize("dtype", ["bool", "boolean", "category"])
def test_booleans_as_categories(packed, dtype):
    frame, y, fresh = table()
    frame, fresh = (rows.assign(city=(rows["a"] > 0).astype(dtype)) for rows in (frame, fresh))
    models = [encoded(linear_model.LogisticRegression())]
    models += [catboost.CatBoostClassifier(**CATBOOST, cat_features=["city"])] * (
        dtype != "boolean"
    )
    for model in models:
        assert_same(packed(model.fit(frame, y), frame), model, fresh)


@pytest.mark.parametrize("file", ["sample.csv", "sample.parquet"])
def test_none_stays_a_category_if_the_imputer_ignored_it_in_training(packed, tmp_path, file):
    frame, y, fresh = table([*CITIES, None])
    for rows in (frame := frame.copy(), fresh):
        rows["city"] = rows["city"].astype(object).where(rows["city"].notna(), None)
    steps = make_pipeline(SimpleImputer(strategy="most_frequent"), preprocessing.OneHotEncoder())
    columns = make_column_transformer((steps, ["city"]), remainder="passthrough")
    model = make_pipeline(columns, linear_model.LogisticRegression()).fit(frame, y)
    (frame.to_csv if file.endswith("csv") else frame.to_parquet)(tmp_path / file, index=False)
    assert_same(packed(model, tmp_path / file), model, fresh)


@pytest.mark.parametrize(
    ("model", "message"),
    [(forest(), "is not fitted"), (forest().fit([[0], [1]], [1, 1]), "only the class 1")],
)
def test_an_unfitted_or_single_class_model_is_refused(packed, model, message):
    with pytest.raises(LayaError, match=message):
        packed(model, [[0], [1]])


@pytest.mark.parametrize(
    ("dtype", "last"),
    [
        ("f4", xgboost.XGBClassifier(**TREES)),
        ("f4", forest()),
        ("f4", catboost.CatBoostClassifier(**CATBOOST)),
        ("f4", lightgbm.LGBMClassifier(**LIGHTGBM)),
        ("f8", ensemble.HistGradientBoostingClassifier(max_iter=25)),
    ],
    ids=lambda param: param if isinstance(param, str) else type(param).__name__,
)
@pytest.mark.parametrize(
    "steps",
    [
        [preprocessing.PowerTransformer()],
        [preprocessing.PowerTransformer("box-cox")],
        [preprocessing.FunctionTransformer(np.log1p), preprocessing.StandardScaler()],
        [preprocessing.QuantileTransformer(n_quantiles=99, output_distribution="normal")],
    ],
    ids=["yeo-johnson", "box-cox", "log1p", "quantile"],
)
def test_values_exactly_on_a_split_after_a_monotonic_transform(packed, steps, dtype, last):
    """The data has few distinct values, as prices do, so the thresholds equal real values."""
    random = np.random.default_rng(0)
    x = (random.integers(1, 600, (4000, 3)) / 10).astype(dtype)
    y = (x[:, 0] * 3 % 2 + x[:, 1] / 30 + random.normal(size=4000) > 2).astype(int)
    model = make_pipeline(*map(clone, [*steps, last])).fit(x[:1000], y[:1000])
    assert_same(packed(model, x[:20]), model, x, rung="compiled")


def test_trees_after_a_matrix_product_convert_only_where_rounding_cannot_decide(packed):
    frame, y, fresh = (rows[NUMBERS] if rows.ndim > 1 else rows for rows in table())
    model = make_pipeline(PCA(3), preprocessing.StandardScaler(), xgboost.XGBClassifier(**TREES))
    assert_same(packed(model.fit(frame, y), frame), model, fresh, rung="compiled")
    with pytest.raises(LayaError, match="in FP32 exactly"):
        packed(model.fit(frame.astype("f4"), y), fresh.astype("f4"))
    model = make_pipeline(PCA(3), ensemble.HistGradientBoostingClassifier(max_iter=9))
    with pytest.raises(LayaError, match="histogram boosting after PCA"):
        packed(model.fit(frame, y), fresh)


def test_linear_trees_on_large_values(packed):
    frame, y, fresh = (rows[NUMBERS] + 1e4 if rows.ndim > 1 else rows for rows in table())
    model = lightgbm.LGBMClassifier(**LIGHTGBM, linear_tree=True).fit(frame, y)
    assert not differing(packed(model, frame), model, fresh, tolerance=1e-6).any()


def test_bagging_around_catboost(packed):
    frame, y, fresh = (rows[NUMBERS].to_numpy() if rows.ndim > 1 else rows for rows in table())
    model = ensemble.BaggingClassifier(catboost.CatBoostClassifier(**CATBOOST), 2).fit(frame, y)
    assert_same(packed(model, frame), model, fresh, rung="compiled")
