"""The workflow's SVM, MLP, forest and RF-AUC-Cor selector as binary scikit-learn estimators."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import ClassifierTags, check_consistent_length, check_random_state, check_scalar
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from brainvote.models import mlp, svm
from brainvote.models.forest import grow_forest
from brainvote.models.trees import compute_feature_ranks
from brainvote.preprocessing.gram import choose_gram_dtype
from brainvote.preprocessing.scaling import (
    Standardizer,
    compute_column_medians,
    impute_missing_values,
)
from brainvote.selection.rf_auc_cor import SELECTOR_TREE_COUNT, OutOfBagScorer, run_rf_auc_cor
from brainvote.tasks.base import FitRequest
from brainvote.tasks.logistic import compute_sigmoid
from brainvote.utils.typing import BoolArray, FloatArray, IntArray

__all__ = ["ForestClassifier", "GramSVC", "RFAUCCor", "SpanMLPClassifier"]

ClassWeight = str | dict[Any, float] | None


class _BinaryClassifier(ClassifierMixin, BaseEstimator):
    """The input validation and label encoding that the classifiers share."""

    class_weight: ClassWeight

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _prepare_fit(
        self, X: ArrayLike, y: ArrayLike, seed: int = 0
    ) -> tuple[FloatArray, FitRequest]:
        values, targets = validate_data(self, X, y, dtype=np.float32, order="C")
        self.classes_, labels = _encode_labels(targets)
        weights = np.ones(len(labels))
        if self.class_weight is not None:
            weights = compute_sample_weight(self.class_weight, targets)
        if not (np.isfinite(weights) & (weights > 0)).all():
            raise ValueError(f"class_weight must give positive weights, not {self.class_weight!r}.")
        indices = np.arange(len(values))
        return values, FitRequest(indices, labels, weights, indices[:0], seed)

    def _check_features(self, X: ArrayLike) -> FloatArray:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, dtype=np.float32, order="C")

    def _decode_labels(self, is_positive: NDArray[np.bool_]) -> NDArray[Any]:
        return self.classes_[is_positive.astype(int)]


class _GramClassifier(_BinaryClassifier):
    """A classifier on the inner products of standardized scans with the training scans."""

    def _fit_gram(self, values: FloatArray) -> FloatArray:
        self.standardiser_ = Standardizer.fit(values)
        self.basis_ = self.standardiser_.apply(values).astype(choose_gram_dtype(values), copy=False)
        return self._compute_gram(self.basis_)

    def _standardize(self, X: ArrayLike) -> FloatArray:
        values = self._check_features(X)
        return self.standardiser_.apply(values)

    def _compute_gram(self, scaled: FloatArray) -> FloatArray:
        return np.divide(scaled @ self.basis_.T, scaled.shape[1], dtype=np.float64)


class GramSVC(_GramClassifier):
    """An SVM on standardized features, with kernels scaled by the feature count p.

    For probabilities, wrap it in `CalibratedClassifierCV`.

    Parameters
    ----------
    C
        The cost of a margin violation.
    kernel
        `"poly"`: (1 + ⟨x, x'⟩ / p) ^ `degree`. `"rbf"`: exp(−`gamma` ‖x − x'‖² / p).
    class_weight
        `"balanced"`, or a weight for each class.
    """

    def __init__(
        self,
        C: float = 1.0,
        *,
        kernel: str = "poly",
        degree: int = 1,
        gamma: float = 1.0,
        class_weight: ClassWeight = None,
    ) -> None:
        self.C = C
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.class_weight = class_weight

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit on `X` of shape (n_samples, n_features) and binary `y` of shape (n_samples,)."""
        _check_option(self.kernel, "kernel", ("poly", "rbf"))
        check_scalar(self.degree, "degree", Integral, min_val=1)
        for name in ("C", "gamma"):
            check_scalar(getattr(self, name), name, Real, min_val=0, include_boundaries="neither")
        values, request = self._prepare_fit(X, y)
        gram = self._fit_gram(values)
        self.norms_ = gram.diagonal().copy()
        kernel = svm.apply_kernel(gram, self.norms_, self.norms_, self.get_params())
        self.dual_coef_, self.intercept_ = svm.solve_svm(kernel, request, [self.C])
        return self

    def decision_function(self, X: ArrayLike) -> FloatArray:
        """Return shape (n_samples,); a positive value predicts `classes_[1]`."""
        scaled = self._standardize(X)
        norms = np.square(scaled).mean(axis=1, dtype=np.float64)
        kernel = svm.apply_kernel(self._compute_gram(scaled), norms, self.norms_, self.get_params())
        return kernel @ self.dual_coef_[0] + self.intercept_[0]

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return the class of each row of `X`, with shape (n_samples,)."""
        return self._decode_labels(self.decision_function(X) > 0)


class SpanMLPClassifier(_GramClassifier):
    """A multilayer perceptron on standardized features, trained in the training scans' span.

    Parameters
    ----------
    activation
        `"relu"` or `"tanh"`.
    layers, units
        The number of hidden layers, and the size of each.
    class_weight
        `"balanced"`, or a weight for each class.
    """

    def __init__(
        self,
        *,
        activation: str = "relu",
        layers: int = 1,
        units: int = 32,
        class_weight: ClassWeight = None,
        random_state: Any = None,
    ) -> None:
        self.activation = activation
        self.layers = layers
        self.units = units
        self.class_weight = class_weight
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit on `X` of shape (n_samples, n_features) and binary `y` of shape (n_samples,)."""
        _check_option(self.activation, "activation", ("relu", "tanh"))
        for name in ("layers", "units"):
            check_scalar(getattr(self, name), name, Integral, min_val=1)
        values, request = self._prepare_fit(X, y, _draw_seed(self.random_state))
        gram = self._fit_gram(values)
        self.network_ = mlp.train_mlp_batch(
            gram[None], request.labels[None], request.weights[None], self.get_params(), request.seed
        )
        return self

    def predict_proba(self, X: ArrayLike) -> FloatArray:
        """Return the class probabilities of each row of `X`, with shape (n_samples, 2)."""
        gram = self._compute_gram(self._standardize(X))
        return _stack_binary_probabilities(compute_sigmoid(self.network_.compute_logits(gram)[0]))

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return the class of each row of `X`, with shape (n_samples,)."""
        return self._decode_labels(self.predict_proba(X)[:, 1] > 0.5)


class ForestClassifier(_BinaryClassifier):
    """A random forest of unpruned Gini trees that try √p features at each split.

    Parameters
    ----------
    n_estimators
        The number of trees. With one `random_state`, a smaller forest is a prefix of a larger.
    class_weight
        `"balanced"`, or a weight for each class; it sets the probability of a bootstrap draw.
    oob_score
        Whether to compute `oob_decision_function_` and `oob_score_`, the out-of-bag
        probabilities and accuracy.
    """

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        class_weight: ClassWeight = None,
        oob_score: bool = False,
        random_state: Any = None,
    ) -> None:
        self.n_estimators = n_estimators
        self.class_weight = class_weight
        self.oob_score = oob_score
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit on `X` of shape (n_samples, n_features) and binary `y` of shape (n_samples,).

        Rows with equal values in `groups`, of shape (n_samples,), are bootstrapped together.
        """
        check_scalar(self.n_estimators, "n_estimators", Integral, min_val=1)
        values, request = self._prepare_fit(X, y, _draw_seed(self.random_state))
        check_consistent_length(values, groups)
        subject_indices = request.training_indices if groups is None else np.asarray(groups)
        self.forest_ = grow_forest(
            values, compute_feature_ranks(values), subject_indices, request, self.n_estimators
        )
        if self.oob_score:
            votes = self.forest_.predict_out_of_bag(values, request.training_indices)
            self.oob_decision_function_ = _stack_binary_probabilities(votes)
            self.oob_score_ = float(
                np.mean((votes > 0.5) == request.labels, where=~np.isnan(votes))
            )
        return self

    def predict_proba(self, X: ArrayLike) -> FloatArray:
        """Return the class probabilities of each row of `X`, with shape (n_samples, 2)."""
        values = self._check_features(X)
        return _stack_binary_probabilities(
            self.forest_.predict_tree_votes(values, np.arange(len(values))).mean(axis=0)
        )

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return the class of each row of `X`, with shape (n_samples,)."""
        return self._decode_labels(self.predict_proba(X)[:, 1] > 0.5)


class RFAUCCor(SelectorMixin, BaseEstimator):
    """RF-AUC-Cor: rank features by AUC, interleave uncorrelated ones, and keep the best prefix.

    `fit` imputes missing values by the column's median; `transform` leaves them missing. The
    result does not depend on the order of rows or columns.

    Parameters
    ----------
    k
        The number of uncorrelated features after each top-ranked one, or several candidates.
    n_estimators
        The number of trees in each forest.

    Attributes
    ----------
    scores_ : shape (n_features,)
        The out-of-bag AUC of each feature by itself.
    orders_, prefix_scores_ : shape (n_candidates, n_features)
        For each `k` in ascending order, the feature order and the AUC of each prefix.
    k_, subset_
        The best `k`, and the feature indices of its best prefix.
    """

    def __init__(
        self,
        k: int | Sequence[int] = (0, 1, 2, 3, 4, 5),
        *,
        n_estimators: int = SELECTOR_TREE_COUNT,
        random_state: Any = None,
    ) -> None:
        self.k = k
        self.n_estimators = n_estimators
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        # The only tag by which scikit-learn knows that `y` must have two classes.
        tags.classifier_tags = ClassifierTags(multi_class=False)
        return tags

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit on `X` of shape (n_samples, n_features) and binary `y` of shape (n_samples,).

        Rows with equal values in `groups`, of shape (n_samples,), are bootstrapped together.
        """
        check_scalar(self.n_estimators, "n_estimators", Integral, min_val=1)
        k_values = sorted(
            {check_scalar(k, "k", Integral, min_val=0) for k in np.ravel(self.k).tolist()}
        )
        if not k_values:
            raise ValueError(f"k must hold at least one integer, not {self.k!r}.")
        values, targets = validate_data(self, X, y, dtype=np.float32, ensure_all_finite="allow-nan")
        check_consistent_length(values, groups)
        labels = _encode_labels(targets)[1]
        values = impute_missing_values(values, compute_column_medians(values))
        # Sorting by content makes the random draws independent of the input's order.
        rows = np.lexsort([labels, *np.sort(values, axis=1).T])
        columns = np.lexsort(np.vstack([values[rows], np.sort(values, axis=0)]))
        values = values[rows].take(columns, axis=1)
        subject_indices = np.arange(len(rows)) if groups is None else np.asarray(groups)[rows]
        seed = _draw_seed(self.random_state)
        fit_mask = np.ones(len(rows), bool)
        scorer = OutOfBagScorer(
            values, labels[rows], subject_indices, fit_mask, self.n_estimators, seed
        )

        result = run_rf_auc_cor(scorer, k_values)
        best_index = result.best_candidate_index
        self.scores_ = result.feature_scores[np.argsort(columns)]
        self.orders_ = columns[result.feature_orders]
        self.prefix_scores_, self.k_ = result.prefix_scores, k_values[best_index]
        self.subset_ = self.orders_[best_index, : result.subset_sizes[best_index]]
        return self

    def _get_support_mask(self) -> BoolArray:
        check_is_fitted(self)
        return np.isin(np.arange(self.n_features_in_), self.subset_)


def _encode_labels(targets: NDArray[Any]) -> tuple[NDArray[Any], IntArray]:
    """Return the two classes, and the class index of each row."""
    if targets.dtype.kind not in "biuU":  # The check is slow, and these kinds always pass it.
        check_classification_targets(targets)
    classes, labels = np.unique(targets, return_inverse=True)
    if len(classes) != 2:
        raise ValueError(
            f"Only binary classification is supported. y has {len(classes)} class(es); "
            "for more than two, fit one estimator for each, as OneVsRestClassifier does."
        )
    return classes, labels


def _draw_seed(random_state: Any) -> int:
    return int(check_random_state(random_state).randint(2**31 - 1))


def _stack_binary_probabilities(positive_probabilities: FloatArray) -> FloatArray:
    return np.column_stack([1 - positive_probabilities, positive_probabilities])


def _check_option(value: str, name: str, options: tuple[str, ...]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be one of {options}, not {value!r}.")
