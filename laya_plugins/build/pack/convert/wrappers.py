"""Estimators that hold other estimators. Each is given the function that converts those."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn import base, preprocessing, tree

from laya_plugins.build.pack.convert import forests, scalers, svm
from laya_plugins.build.pack.convert.features import Features
from laya_plugins.build.pack.convert.outputs import GraphOutputs, shares
from laya_plugins.build.pack.graph import Tensor, Unconvertible, join, total

Convert = Callable[[Any, Features], GraphOutputs]


def calibrated(model: Any, features: Features, convert: Convert) -> GraphOutputs:
    folds = [_calibrated_fold(fold, features, convert) for fold in model.calibrated_classifiers_]
    return GraphOutputs(total(folds) / len(folds), has_ties=True)


def _calibrated_fold(fold: Any, features: Features, convert: Convert) -> Tensor:
    outputs, curves = convert(fold.estimator, features), fold.calibrators
    has_margins = hasattr(fold.estimator, "decision_function")
    if fold.method == "temperature":
        if has_margins:
            logits = join([-m, m]) if (m := outputs.values()).width == 1 else m
        else:
            logits = (outputs.each_probability() + 1e-12).apply("Log")
        return (logits * float(curves[0].beta_)).softmax()
    x = _response(fold.estimator, outputs)
    if fold.method == "sigmoid":
        y = (-(x * [c.a_ for c in curves] + [c.b_ for c in curves])).sigmoid()
    else:
        single = curves[0].X_thresholds_.dtype == np.float32
        xs, ys = [c.X_thresholds_ for c in curves], [c.y_thresholds_ for c in curves]
        y = x.single(single).interpolate(xs, ys).single(single)
    if len(fold.classes) == 2:
        return join([1 - y, y])
    return shares(
        _spread(y, np.searchsorted(fold.classes, fold.estimator.classes_), len(fold.classes))
    )


def _response(model: Any, outputs: GraphOutputs) -> Tensor:
    """Its margins if it has them, and else its probabilities. Of two classes, the second's."""
    if hasattr(model, "decision_function") or base.is_regressor(model):
        return outputs.values()
    p = outputs.each_probability()
    return p[1] if p.width == 2 else p


def _spread(scores: Tensor, classes: Any, count: int) -> Tensor:
    """With zeros for the classes that a part never saw."""
    return scores if len(classes) == count else scores @ np.eye(count)[classes]


def thresholded(model: Any, features: Features, convert: Convert) -> GraphOutputs:
    inner = getattr(model, "estimator_", model.estimator)
    outputs = convert(inner, features)
    on_margins, threshold, is_first_positive = threshold_of(model)
    if on_margins:
        score = -outputs.values() if is_first_positive else outputs.values()
    else:
        score = outputs.each_probability()[0 if is_first_positive else 1]
    falls_short = (score < threshold).as_number()
    second_wins = falls_short if is_first_positive else 1 - falls_short
    if on_margins:
        return outputs.cut_at(-threshold if is_first_positive else threshold, second_wins)
    threshold = 1 - threshold if is_first_positive else threshold
    return dataclasses.replace(outputs, predicted=second_wins, threshold=threshold)


def threshold_of(model: Any) -> tuple[bool, float, bool]:
    """Whether it is on margins, its value, and whether it is the first class that must reach it."""
    on_margins = model.response_method == "decision_function" or not hasattr(model, "predict_proba")
    if hasattr(model, "best_threshold_"):
        threshold, positive = model.best_threshold_, model._curve_scorer._get_pos_label()
    else:
        threshold, positive = model.threshold, model.pos_label
    threshold = (0.0 if on_margins else 0.5) if threshold == "auto" else float(threshold)
    return on_margins, threshold, positive is not None and positive == model.classes_[0]


def voting(model: Any, features: Features, convert: Convert) -> GraphOutputs:
    parts = [convert(part, features) for part in model.estimators_]
    if base.is_regressor(model):
        scores = [part.values() for part in parts]
    else:
        scores = [p.each_probability() if model.voting == "soft" else p.winner() for p in parts]
    if (weights := model._weights_not_none) is None:
        mean = total(scores) / len(scores)
    else:
        mean = total([s * weight for s, weight in zip(scores, weights, strict=True)]) / sum(weights)
    return (
        GraphOutputs(margins=mean)
        if base.is_regressor(model)
        else GraphOutputs(mean, has_ties=True)
    )


def bagging(model: Any, features: Features, convert: Convert) -> GraphOutputs:
    parts = list(zip(model.estimators_, model.estimators_features_, strict=True))
    count, features = getattr(model, "n_classes_", 1), features.used().as_array()
    classifies, margins = base.is_classifier(model), None
    if all(isinstance(_past_samplers(part), tree.BaseDecisionTree) for part, _ in parts):
        made = []
        for part, columns in parts:  # as one ensemble, which is many times faster
            places = np.eye(count)[part.classes_.astype(int) if classifies else [0]]
            made.append(forests.read_tree(_past_samplers(part), places.__rmatmul__, columns))
        mean = forests.sums(made, np.zeros(count), features) / len(parts)
        return GraphOutputs(mean, has_ties=True) if classifies else GraphOutputs(margins=mean)
    each = [convert(part, features[columns]) for part, columns in parts]
    if not classifies:
        return GraphOutputs(margins=total([outputs.values() for outputs in each]) / len(each))
    if all(
        outputs.margins and len(p.classes_) == count
        for (p, _), outputs in zip(parts, each, strict=True)
    ):
        margins = total([outputs.values() for outputs in each]) / len(each)
    votes = [
        _spread(
            outputs.each_probability() if hasattr(part, "predict_proba") else outputs.winner(),
            part.classes_.astype(int),
            count,
        )
        for (part, _), outputs in zip(parts, each, strict=True)
    ]
    by_probability = GraphOutputs(total(votes) / len(votes), has_ties=True)
    return dataclasses.replace(by_probability, margins=margins, predicted=by_probability.winner())


def _past_samplers(model: Any) -> Any:
    """imbalanced-learn's ensembles put a sampler before each member."""
    *steps, (_, last) = getattr(model, "steps", [("", model)])
    return last if all(hasattr(step, "fit_resample") for _, step in steps) else model


def ada_boost(model: Any, features: Features, convert: Convert) -> GraphOutputs:
    if getattr(model, "algorithm", None) == "SAMME.R":
        raise Unconvertible('AdaBoostClassifier with algorithm="SAMME.R"')
    count, features = model.n_classes_, features.used().as_array()
    weights = model.estimator_weights_ / model.estimator_weights_.sum()
    # What a vote for each class adds to the margins.
    effects = np.array([[-2.0], [2.0]]) if count == 2 else (np.eye(count) * count - 1) / (count - 1)
    parts = [
        (part, weight * effects[np.searchsorted(model.classes_, part.classes_)])
        for part, weight in zip(model.estimators_, weights, strict=False)
    ]
    if all(isinstance(part, tree.DecisionTreeClassifier) for part, _ in parts):
        made = [forests.read_tree(part, partial(_of_winner, effect)) for part, effect in parts]
        margins = forests.sums(made, np.zeros(effects.shape[1]), features)
    else:
        margins = total([convert(part, features).winner() @ effect for part, effect in parts])
    if count == 2:
        return GraphOutputs.of_logits(margins)
    return GraphOutputs((margins / (count - 1)).softmax(), margins)


def ada_boost_median(model: Any, features: Features, convert: Convert) -> GraphOutputs:
    """The regressor: the lowest answer with half of the weight at or below it."""
    count, features = len(model.estimators_), features.used().as_array()
    if all(isinstance(part, tree.DecisionTreeRegressor) for part in model.estimators_):
        parts = zip(model.estimators_, np.eye(count), strict=True)
        made = [forests.read_tree(part, partial(np.multiply, row)) for part, row in parts]
        each = forests.sums(made, np.zeros(count), features)
    else:
        each = join([convert(part, features).values() for part in model.estimators_])
    weights = model.estimator_weights_[:count, None]
    above = join([(each > each[at]).as_number() @ weights for at in range(count)])
    return GraphOutputs(margins=-(above > weights.sum() / 2).where(-np.inf, -each).max())


def transformed_target(model: Any, features: Features, convert: Convert) -> GraphOutputs:
    values = features.computed(convert(model.regressor_, features).values(), dtype=np.float64)
    transformer = model.transformer_
    if isinstance(transformer, preprocessing.FunctionTransformer):
        inverse = transformer.inverse_func
        step = preprocessing.FunctionTransformer(inverse, kw_args=transformer.inv_kw_args)
        return GraphOutputs(margins=scalers.function(step, values).numbers())
    if "Scaler" not in type(transformer).__name__:
        raise Unconvertible(f"a target that is transformed by {type(transformer).__name__}")
    at_0, at_1 = transformer.inverse_transform(np.outer([0, 1], np.ones(len(values))))
    return GraphOutputs(margins=values.numbers() * (at_1 - at_0) + at_0)


def _of_winner(effects: Any, probabilities: Any) -> Any:
    return effects[probabilities.argmax(axis=1)]


def stacking(model: Any, features: Features, convert: Convert) -> GraphOutputs:
    methods = [method for method in model.stack_method_ if method != "drop"]
    columns = []
    for part, method in zip(model.estimators_, methods, strict=True):
        outputs = convert(part, features)
        if method == "predict_proba":
            p = outputs.each_probability()
            columns.append(p[1] if len(model.classes_) == 2 else p)
        elif method == "predict" and base.is_classifier(part):
            columns.append(outputs.winner() @ np.reshape(part.classes_, (-1, 1)))
        else:
            columns.append(outputs.values())
    stacked = Features.whole(features.inputs, joined := join(columns), joined.width, np.float64)
    if model.passthrough:
        stacked = Features.joined([stacked, features], features.is_sparse).as_array()
    return convert(model.final_estimator_, stacked)


def one_vs_rest(model: Any, features: Features, convert: Convert) -> GraphOutputs:
    each = [convert(part, features) for part in model.estimators_]
    if len(each) == 1:  # it goes by the margin or the probability, and not by the part's `predict`
        only = dataclasses.replace(each[0], predicted=None, threshold=None)
        is_shifted = only.link is not None and only.link(0) != 0.5
        return only.cut_at(0, only.winner()[1]) if is_shifted else only
    pairs = list(zip(model.estimators_, each, strict=True))
    ranking = join([_response(part, outputs) for part, outputs in pairs])
    margins = ranking if hasattr(model, "decision_function") else None
    p = join([o.each_probability()[1] for o in each]) if hasattr(model, "predict_proba") else None
    if model.multilabel_:
        return GraphOutputs(p, margins, (ranking > (0 if margins else 0.5)).as_number())
    if p is not None:
        p = (whole := p.sum()).equals(0).where(p, p / whole)
    return GraphOutputs(p, margins, GraphOutputs(margins=ranking).winner(), has_ties=True)


def one_vs_one(model: Any, features: Features, convert: Convert) -> GraphOutputs:
    pairs = [(part, convert(part, features)) for part in model.estimators_]
    duels = join([-_response(part, outputs) for part, outputs in pairs])
    first_wins = join([outputs.winner()[0] for _, outputs in pairs])
    _, margins = svm.one_vs_one(duels, first_wins, len(model.classes_))
    if margins.width > 2:
        return GraphOutputs(margins=margins)
    cut = 0.0 if hasattr(model.estimators_[0], "decision_function") else 0.5
    return GraphOutputs(margins=margins[1]).cut_at(cut, (margins[1] > cut).as_number())


def multi_output(model: Any, features: Features, convert: Convert) -> GraphOutputs:
    each = [convert(part, features) for part in model.estimators_]
    if base.is_regressor(model):
        return GraphOutputs(margins=join([outputs.values() for outputs in each]))
    if any(len(part.classes_) != 2 for part in model.estimators_):
        raise Unconvertible("a MultiOutputClassifier whose outputs are not all yes or no")
    p = join([outputs.class_scores()[-1] for outputs in each])
    return GraphOutputs(p, predicted=join([outputs.winner()[1] for outputs in each]))
