"""Ridge regression from cross-products, so that its cost is independent of the number of rows.

X is a column of ones followed by the features. A `gram` is XᵀX [size, size] and a `product` is XᵀY [size, target].
The loss is the mean squared error plus `penalty` times the squared weights of the features after they are multiplied
by `inverse_scale` [feature]. The intercept has no penalty.
"""

from collections.abc import Iterable

import numpy as np

FEW_TARGETS = 16  # up to this count, one product for all penalties is faster than a loop over them


def compute_feature_variances(gram: np.ndarray) -> np.ndarray:
    """Return the variance of each feature."""
    return np.diag(gram)[1:] / gram[0, 0] - (gram[0, 1:] / gram[0, 0]) ** 2


def solve_ridge(
    gram: np.ndarray, product: np.ndarray, penalty: float | np.ndarray, inverse_scale: np.ndarray
) -> np.ndarray:
    """Return the coefficients [size, target], the intercept first. `penalty` is one number, or one for each target."""
    basis, shrinkage = _diagonalize(gram, np.atleast_1d(penalty), inverse_scale)
    return basis @ (basis.T @ product * shrinkage.T)


def compute_validation_errors(
    grams: np.ndarray,
    products: np.ndarray,
    penalties: np.ndarray,
    inverse_scale: np.ndarray,
    folds: Iterable[int],
) -> np.ndarray:
    """Return [penalty, target]: the squared error, up to a constant, when each of `folds` is left out in turn.

    The first axis of `grams` and `products` is the fold. A fold with no rows, or with all of them, is skipped.
    """
    gram, product = grams.sum(axis=0), products.sum(axis=0)
    size, target_count = product.shape
    errors = np.zeros((len(penalties), target_count))
    for fold in folds:
        if not 0 < grams[fold, 0, 0] < gram[0, 0]:
            continue
        basis, shrinkage = _diagonalize(gram - grams[fold], penalties, inverse_scale)
        coordinates = basis.T @ (product - products[fold])
        errors -= 2 * shrinkage @ (coordinates * (basis.T @ products[fold]))
        # The sum of squared predictions: rotate the coefficients or the fold's gram, whichever is smaller.
        if target_count <= max(FEW_TARGETS, size / len(penalties)):
            coefficients = basis @ (shrinkage.T[..., None] * coordinates[:, None]).reshape(size, -1)
            errors += np.einsum("sc,sc->c", coefficients, grams[fold] @ coefficients).reshape(errors.shape)
        else:
            rotated = basis.T @ grams[fold] @ basis
            for error, factors in zip(errors, shrinkage, strict=True):
                error += np.einsum(
                    "st,st->t", coordinates, rotated * np.outer(factors, factors) @ coordinates
                )
    return errors


def _diagonalize(
    gram: np.ndarray, penalties: np.ndarray, inverse_scale: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a basis in which the penalised `gram` is diagonal, and that diagonal's inverse [penalty, size].

    The basis is the constant, followed by the principal axes of the scaled features.
    """
    count, mean = gram[0, 0], gram[0, 1:] / gram[0, 0]
    centred = (gram[1:, 1:] - np.outer(count * mean, mean)) * np.outer(inverse_scale, inverse_scale)
    variances, axes = np.linalg.eigh(centred)
    basis = np.eye(len(gram))
    basis[1:, 1:] = inverse_scale[:, None] * axes
    basis[0, 1:] = -mean @ basis[1:, 1:]
    shrinkage = np.full((len(penalties), len(gram)), 1 / count)
    shrinkage[:, 1:] = 1 / (variances.clip(0) + count * penalties[:, None])
    return basis, shrinkage
