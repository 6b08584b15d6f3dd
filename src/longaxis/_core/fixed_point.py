"""Fixed-point iteration with Anderson acceleration."""

from collections.abc import Callable

import numpy as np

HISTORY_LENGTH = 16


def find_fixed_point(
    function: Callable[[np.ndarray], np.ndarray], point: np.ndarray, tol: float, max_iter: int
) -> tuple[np.ndarray, float]:
    """Return the last image and the maximum norm of its step, which is at most `tol` on success."""
    step_changes, image_changes = np.empty((2, HISTORY_LENGTH, len(point)))
    history_count, min_norm, last_image, last_step = 0, np.inf, point, point
    for _ in range(max_iter):
        image = function(point)
        step = image - point
        if (max_step := float(np.abs(step).max(initial=0))) <= tol:
            break
        norm = float(np.linalg.norm(step))
        if norm > 2 * min_norm and history_count > 1:
            # The extrapolation overshot, so restart from the last plain iterate.
            point, history_count, min_norm = last_image, 0, np.inf
            continue
        point, min_norm = image, min(min_norm, norm)
        if history_count:
            index = (history_count - 1) % HISTORY_LENGTH
            np.subtract(step, last_step, out=step_changes[index])
            np.subtract(image, last_image, out=image_changes[index])
            changes = step_changes[:history_count]
            coefficients = np.linalg.lstsq(changes @ changes.T, changes @ step, rcond=1e-12)[0]
            point = image - coefficients @ image_changes[:history_count]
        history_count, last_image, last_step = history_count + 1, image, step
    return image, max_step
