import pickle
from concurrent.futures import ThreadPoolExecutor

import lightgbm
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import scipy.sparse
import xgboost
from skl2onnx import to_onnx
from sklearn.base import clone, is_classifier
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification, make_multilabel_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC

from laya_plugins import LayaClassifier, LayaError

X, Y = make_classification(6000, 6, n_informative=3, n_classes=3, class_sep=2, random_state=0)
NAMES = np.array(["allow", "block", "review"])[Y]
LINEAR = LogisticRegression().fit(X[:500], NAMES[:500])


def cached(model, **options):
    return LayaClassifier(
        model, **{"model_version": "v1", "bypass": "never", "random_state": 0} | options
    )


def check_matches_model(model, inputs, expected=None, **options):
    """Check that first and repeated answers equal the model's, and that repeats hit the cache."""
    classifier = cached(model, **options)
    expected = model.predict_proba(inputs) if expected is None else expected
    for _ in range(2):
        np.testing.assert_allclose(classifier.predict_proba(inputs), expected, atol=1e-6)
    stats = classifier.stats()["cache"]
    assert stats["hits"] >= stats["misses"] > 0
    if hasattr(model, "classes_"):
        np.testing.assert_array_equal(classifier.predict(inputs), model.predict(inputs))
    np.testing.assert_allclose(
        pickle.loads(pickle.dumps(classifier)).predict_proba(inputs), expected, atol=1e-6
    )


def test_models_of_each_library_are_cached():
    rows = X[:40]
    check_matches_model(LINEAR, rows)
    check_matches_model(LINEAR, rows.tolist())
    trees = xgboost.XGBClassifier(n_estimators=5).fit(X[:500], Y[:500])
    check_matches_model(trees, rows)
    check_matches_model(trees.get_booster(), rows, trees.predict_proba(rows))
    booster = lightgbm.train({"objective": "binary", "verbose": -1}, lightgbm.Dataset(X, Y == 1), 5)
    check_matches_model(
        booster, rows, np.stack([1 - booster.predict(rows), booster.predict(rows)], axis=1)
    )
    graph = to_onnx(LINEAR, rows.astype(np.float32)).SerializeToString()
    check_matches_model(onnxruntime.InferenceSession(graph), rows, LINEAR.predict_proba(rows))
    check_matches_model(LINEAR.decision_function, rows, LINEAR.predict_proba(rows))


def test_each_form_of_input_is_cached():
    frame = pd.DataFrame(X[:500]).add_prefix("c").assign(city=NAMES[::-1][:500])
    columns = make_column_transformer((OneHotEncoder(), ["city"]), remainder="passthrough")
    check_matches_model(
        make_pipeline(columns, LogisticRegression()).fit(frame, Y[:500]), frame[100:140]
    )
    sparse = scipy.sparse.random(300, 5000, 0.01, "csr", random_state=0)
    model = LogisticRegression().fit(sparse, Y[:300])
    for inputs in (sparse[:40], sparse[:40].tocoo(), sparse[:40].toarray()):
        check_matches_model(model, inputs)
    texts = ["turn on alerts", "turn off alerts", "我要退款", "我不要退款", "", "refund 10 euros"]
    text_model = make_pipeline(TfidfVectorizer(analyzer="char"), LogisticRegression())
    for inputs in (texts, np.array(texts), pd.Series(texts, index=range(7, 13))):
        check_matches_model(text_model.fit(texts, [0, 1] * 3), inputs)


def test_multi_label_models_are_cached():
    x, y = make_multilabel_classification(200, random_state=0)
    check_matches_model(RandomForestClassifier(5, random_state=0).fit(x, y), x[:40])
    trees = xgboost.XGBClassifier(n_estimators=3).fit(x, y[:, :2])
    check_matches_model(trees, x[[np.abs(trees.predict_proba(x).sum(axis=1) - 1).argmin()]])
    check_matches_model(OneVsRestClassifier(LogisticRegression(max_iter=500)).fit(x, y), x[:40])


@pytest.mark.parametrize("positive", [None, False])
def test_a_tuned_threshold_is_followed(positive):
    tuned = FixedThresholdClassifier(LogisticRegression(), threshold=0.1, pos_label=positive)
    check_matches_model(make_pipeline(StandardScaler(), tuned).fit(X, Y == 1), X[:60])
    check_matches_model(
        TunedThresholdClassifierCV(LogisticRegression(), cv=2).fit(X[:300], Y[:300] == 1), X[:60]
    )


def test_a_dataframe_reference_can_reveal_that_the_outputs_are_logits():
    frame = pd.DataFrame(X[:300])
    classifier = cached(lambda rows: np.asarray(rows)[:, :1], reference=frame)
    assert classifier.predict(frame[:1] * 0 + 0.3).tolist() == [1]
    assert classifier.predict(frame[:0]).shape == (0,)


def test_a_model_that_changes_its_classes_in_place():
    classifier = cached(model := LogisticRegression().fit(X[:99], Y[:99] == 0))
    classifier.predict(X[:5])
    model.fit(X[:99], Y[:99])
    np.testing.assert_array_equal(classifier.predict(X[:20]), model.predict(X[:20]))


def test_later_outputs_can_reveal_labels_or_logits():
    classifier = cached(lambda rows: rows)
    assert classifier.predict([[0.25, 0.75]]).tolist() == [1]
    assert classifier.predict([[0.25, 0.75], [0.75, 0.75]]).tolist() == [[0, 1], [1, 1]]
    assert classifier.predict_proba([[0.25, 0.75], [-3, 3]]).sum(axis=1) == pytest.approx(1)


def test_inputs_that_differ_only_in_low_bits_or_column_order_do_not_share_entries():
    def parity(rows):
        return np.eye(2)[[int(value) % 2 for value in np.asarray(rows)[:, 0]]]

    classifier = cached(parity, max_disagreement=0)
    for base in (2.0**24, 2**53):
        assert classifier.predict(np.array([[base], [base + 1]])).tolist() == [0, 1]
    wide = pd.DataFrame({"id": [2**60, 2**60 + 1], "x": 0.5})
    assert cached(lambda rows: np.eye(2)[rows["id"] % 2]).predict(wide).tolist() == [0, 1]
    frame = pd.DataFrame({"a": [0], "b": [1]})
    assert [
        classifier.predict(frame)[0],
        classifier.predict(frame.set_axis(["b", "a"], axis=1)[["a", "b"]])[0],
    ] == [0, 1]


@pytest.mark.parametrize("reference", [None, X[:500]], ids=["from traffic", "from a reference"])
def test_the_budget_holds_with_many_threads(reference):
    classifier = cached(LINEAR, max_disagreement=0.01, reference=reference)
    with ThreadPoolExecutor(4) as pool:
        answers = np.concatenate(list(pool.map(classifier.predict, np.split(X, 300))))
    assert np.mean(answers != LINEAR.predict(X)) <= 0.01
    assert classifier.stats()["cache"]["similar_hits"] > 1500


def test_a_change_of_model_or_version_empties_the_cache():
    classifier, replacement = cached(LINEAR), LogisticRegression().fit(X[:500], Y[:500] == 0)
    classifier.predict(X[:5])
    classifier.model = replacement
    np.testing.assert_array_equal(classifier.predict(X[:5]), replacement.predict(X[:5]))
    assert classifier.set_params(model_version="v2").stats() == {"cache": {}}


def test_it_works_in_a_pipeline_and_a_grid_search():
    pipeline = make_pipeline(StandardScaler(), cached(LogisticRegression()))
    search = GridSearchCV(pipeline, {"layaclassifier__model__C": [1e-9, 1]}, cv=2)
    search.fit(X[:300], NAMES[:300])
    assert is_classifier(clone(pipeline))
    assert search.best_params_ == {"layaclassifier__model__C": 1}
    assert search.classes_.tolist() == ["allow", "block", "review"]
    assert search.score(X[300:400], NAMES[300:400]) > 0.8


def test_the_models_errors_propagate_and_nan_is_not_cached():
    classifier = cached(LINEAR)
    classifier.predict(X[:2])
    for inputs in (X[:2, :3], X[0], np.full((1, 6), np.nan)):
        with pytest.raises(ValueError, match=r"X has 3 features|Expected 2D|contains NaN"):
            classifier.predict(inputs)
    answers = iter([[[np.nan, np.nan]], [[0.5, 0.5]]])
    classifier = cached(lambda _: next(answers))
    assert [np.isnan(classifier.predict_proba([[1]])).all() for _ in range(3)] == [
        True,
        False,
        False,
    ]


def test_invalid_models_and_arguments_are_refused():
    with pytest.raises(LayaError, match="gives no probabilities"):
        cached(LinearSVC())
    with pytest.raises(LayaError, match=r"cache_size: Expected `int` >= 1"):
        cached(LINEAR, cache_size=0)
    with pytest.raises(LayaError, match="expected a row of probabilities"):
        cached(lambda rows: LINEAR.predict_proba(rows).argmax(axis=1)).predict(X[:20])
