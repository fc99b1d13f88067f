"""Dispatches an estimator to the converter for its class."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn import (
    base,
    calibration,
    compose,
    discriminant_analysis,
    dummy,
    ensemble,
    feature_selection,
    model_selection,
    multiclass,
    multioutput,
    naive_bayes,
    neural_network,
    tree,
)
from sklearn.pipeline import Pipeline

from laya_plugins.build.pack.convert import (
    catboost,
    forests,
    lightgbm,
    linear,
    router,
    skl2onnx_fallback,
    svm,
    transformers,
    wrappers,
    xgboost,
)
from laya_plugins.build.pack.convert.features import Features
from laya_plugins.build.pack.convert.outputs import GraphOutputs

BOOSTERS = {"xgboost": xgboost, "lightgbm": lightgbm, "catboost": catboost}
THRESHOLD_CLASSIFIERS = (
    model_selection.FixedThresholdClassifier,
    model_selection.TunedThresholdClassifierCV,
)

_WRAPPERS: dict[Any, Callable[[Any, Features, wrappers.Convert], GraphOutputs]] = {
    calibration.CalibratedClassifierCV: wrappers.calibrated,
    THRESHOLD_CLASSIFIERS: wrappers.thresholded,
    (ensemble.VotingClassifier, ensemble.VotingRegressor): wrappers.voting,
    (ensemble.BaggingClassifier, ensemble.BaggingRegressor): wrappers.bagging,
    (ensemble.StackingClassifier, ensemble.StackingRegressor): wrappers.stacking,
    ensemble.AdaBoostClassifier: wrappers.ada_boost,
    ensemble.AdaBoostRegressor: wrappers.ada_boost_median,
    compose.TransformedTargetRegressor: wrappers.transformed_target,
    multiclass.OneVsRestClassifier: wrappers.one_vs_rest,
    multiclass.OneVsOneClassifier: wrappers.one_vs_one,
    (multioutput.MultiOutputClassifier, multioutput.MultiOutputRegressor): wrappers.multi_output,
}

_MODELS: dict[Any, Callable[[Any, Features], GraphOutputs]] = {
    (
        tree.BaseDecisionTree,
        ensemble.RandomForestClassifier,
        ensemble.RandomForestRegressor,
        ensemble.ExtraTreesClassifier,
        ensemble.ExtraTreesRegressor,
    ): forests.forest,
    (
        ensemble.GradientBoostingClassifier,
        ensemble.GradientBoostingRegressor,
    ): forests.gradient_boosting,
    (
        ensemble.HistGradientBoostingClassifier,
        ensemble.HistGradientBoostingRegressor,
    ): forests.histogram_boosting,
    router.RouterRegression: router.convert,
    naive_bayes.GaussianNB: linear.gaussian_bayes,
    (
        naive_bayes.MultinomialNB,
        naive_bayes.ComplementNB,
        naive_bayes.BernoulliNB,
    ): linear.counting_bayes,
    (neural_network.MLPClassifier, neural_network.MLPRegressor): linear.perceptron,
    discriminant_analysis.QuadraticDiscriminantAnalysis: linear.discriminant,
}


def convert(model: Any, features: Features) -> GraphOutputs:
    """Add an estimator or a pipeline to the graph. Raises `Unconvertible` if it is unsupported."""
    model = unwrapped(model)
    if isinstance(model, Pipeline):
        for _, step in model.steps[:-1]:
            features = transformers.transform(step, features)
        return convert(model.steps[-1][1], features)
    if isinstance(model, feature_selection.RFE):
        return convert(model.estimator_, features.mark_used().as_array()[model.support_])
    for classes, convert_wrapper in _WRAPPERS.items():
        if isinstance(model, classes):
            return convert_wrapper(model, features, convert)
    features.mark_used()
    if booster := BOOSTERS.get(library_of(model)):
        return booster.convert(model, features)  # type: ignore[no-any-return]
    for classes, convert_model in _MODELS.items():
        if isinstance(model, classes):
            return convert_model(model, features)
    if hasattr(model, "support_vectors_"):
        return svm.convert(model, features)
    if linear.is_linear(model):
        return linear.linear(model, features)
    if isinstance(model, dummy.DummyClassifier) and model.strategy in ("prior", "most_frequent"):
        probabilities = model.predict_proba(np.zeros((1, len(features))))[0]
        return GraphOutputs(features.inputs.any_column().constant(probabilities))
    if base.is_regressor(model):
        return GraphOutputs(margins=skl2onnx_fallback.convert(model, features))
    return GraphOutputs(skl2onnx_fallback.convert(model, features, zipmap=False))


def unwrapped(model: Any) -> Any:
    """Return the estimator inside a hyperparameter search or another pass-through wrapper."""
    inner = transformers.unfrozen(getattr(model, "best_estimator_", model))
    if type(model).__name__ in ("SelfTrainingClassifier", "RANSACRegressor"):
        inner = getattr(model, "estimator_", None) or model.base_estimator_
    return model if inner is model else unwrapped(inner)


def library_of(model: Any) -> str:
    """Return the supported library that the model's class or a base class is from, or ""."""
    packages = (cls.__module__.partition(".")[0] for cls in type(model).__mro__)
    return next((name for name in packages if name in (*BOOSTERS, "sklearn", "torch")), "")
