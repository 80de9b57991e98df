"""Reference results in float64 NumPy and SciPy. They share no code with the library."""

import numpy as np
import torch
from scipy import stats
from scipy.optimize import brentq
from scipy.special import log_softmax, logsumexp, softmax


def to_float64_array(values):
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().double()
    return np.asarray(values, dtype=np.float64)


def encode_one_hot(target, class_count):
    """Return `(N, C)` probabilities for class indices, and soft labels unchanged."""
    target = to_float64_array(target)
    return target if target.ndim == 2 else (target[:, None] == np.arange(class_count)).astype(float)


def convert_sigmoid_to_softmax(logits, target):
    """Return the two-class logits and soft labels that are equivalent to a sigmoid task."""
    logits, target = to_float64_array(logits).ravel(), to_float64_array(target).ravel()
    return np.stack([0 * logits, logits], 1), np.stack([1 - target, target], 1)


def _compute_loss_derivatives(logits, target, temperature):
    """Return the first and second derivative of each row's loss with respect to 1 / T."""
    logits = to_float64_array(logits)
    probs = softmax(logits / temperature, axis=1)
    shifted = np.where(np.isfinite(logits), logits - logits.max(1, keepdims=True), 0)
    mean_logit = (probs * shifted).sum(1)
    target_logit = (encode_one_hot(target, logits.shape[1]) * shifted).sum(1)
    return mean_logit - target_logit, (probs * (shifted - mean_logit[:, None]) ** 2).sum(1)


def fit_temperature(logits, target, weight=1.0, extra_gap=0.0):
    """Return the T at which the loss's derivative, plus `extra_gap`, is 0."""

    def compute_gradient(log_temperature):
        gradients, _ = _compute_loss_derivatives(logits, target, np.exp(log_temperature))
        return (to_float64_array(weight) * gradients).sum() + extra_gap

    return float(np.exp(brentq(compute_gradient, -25, 25, xtol=1e-11)))


def compute_interval(logits, target, temperature, weight=1.0):
    """Return the 95 % sandwich interval of T for independent rows."""
    weight = to_float64_array(weight)
    gradients, curvatures = weight * np.array(
        _compute_loss_derivatives(logits, target, temperature)
    )
    radius = 1.959964 * temperature * np.linalg.norm(gradients) / curvatures.sum()
    return temperature * np.exp(-radius), temperature * np.exp(radius)


def compute_example_interval(logits, target, temperature, weight=1.0):
    """Return the interval of T, clustered by example, for `(examples, rows, C)` logits.

    Rows whose target is -100 are ignored.
    """
    target = to_float64_array(target).ravel()
    weight = (target != -100) * to_float64_array(weight).ravel()
    derivatives = _compute_loss_derivatives(logits.flatten(0, -2), target, temperature)
    gradients, curvatures = (weight * np.array(derivatives)).reshape(2, len(logits), -1).sum(2)
    example_count = weight.reshape(len(logits), -1).any(1).sum()
    variance = (gradients**2).sum() * example_count / (example_count - 1)
    standard_error = temperature * np.sqrt(variance) / curvatures.sum()
    radius = stats.t.ppf(0.975, example_count - 1) * standard_error
    return temperature * np.exp(-radius), temperature * np.exp(radius)


def compute_loss_grid(logits, target, betas, rows_per_example):
    """Return the sums of log-normalizers, mean gaps and squared example gradients at each beta."""
    logits = to_float64_array(logits)
    gaps = logits.max(1, keepdims=True) - logits
    target_gaps = (encode_one_hot(target, logits.shape[1]) * gaps).sum(1)
    columns = []
    for beta in betas:
        mean_gaps = (softmax(-beta * gaps, axis=1) * gaps).sum(1)
        gradients = (target_gaps - mean_gaps).reshape(-1, rows_per_example).sum(1)
        log_normalizers = logsumexp(-beta * gaps, axis=1)
        columns.append([log_normalizers.sum(), mean_gaps.sum(), (gradients**2).sum()])
    return np.transpose(columns)


def compute_losses(logits, target, temperature=1.0):
    """Return each row's cross-entropy."""
    log_probs = log_softmax(to_float64_array(logits) / temperature, axis=1)
    labels = encode_one_hot(target, log_probs.shape[1])
    return -(labels * np.where(labels > 0, log_probs, 0)).sum(1)


def compute_row_moments(logits, betas, order, non_max_beta):
    """Return the fields of the library's `compute_row_moments`, from their definitions."""
    logits = to_float64_array(logits)
    is_unmasked = logits > -1e9
    shifted = np.where(is_unmasked, logits - logits.max(1, keepdims=True), 0)
    exponents = np.multiply.outer(betas, shifted) / np.log(2)
    terms = is_unmasked * np.exp2(exponents)
    moments = np.stack([(terms * exponents**power).sum(-1) for power in range(order + 1)])
    is_non_max = is_unmasked & (np.arange(logits.shape[1]) != logits.argmax(1)[:, None])
    non_max_terms = is_non_max * np.exp(non_max_beta * shifted)
    return moments, non_max_terms.sum(1), (non_max_terms**2).sum(1), logits.argmax(1)


def compute_binned_error(confidence, outcome, weight, n_bins):
    """Return the ECE and the MCE."""
    bin_indices = np.minimum((confidence * n_bins).astype(int), n_bins - 1)
    masks = [bin_indices == index for index in np.unique(bin_indices)]
    gaps = [abs(np.average((confidence - outcome)[mask], weights=weight[mask])) for mask in masks]
    return np.average(gaps, weights=[weight[mask].sum() for mask in masks]), max(gaps)


def compute_report(logits, target, temperature=1.0, weight=None, n_bins=15, sigmoid=False):
    """Return the NLL, Brier score, accuracy, ECE and MCE by name."""
    if sigmoid:
        logits, target = convert_sigmoid_to_softmax(logits, target)
    logits = to_float64_array(logits)
    labels = encode_one_hot(target, logits.shape[1])
    weight = np.ones(len(logits)) if weight is None else to_float64_array(weight).ravel()
    probs = softmax(logits / temperature, axis=1)
    correct = labels[np.arange(len(logits)), logits.argmax(1)]
    confidence, outcome = (probs[:, 1], labels[:, 1]) if sigmoid else (probs.max(1), correct)
    ece, mce = compute_binned_error(confidence, outcome, weight, n_bins)
    return {
        "nll": np.average(compute_losses(logits, labels, temperature), weights=weight),
        "brier": np.average(((probs - labels) ** 2).sum(1), weights=weight) / (2 if sigmoid else 1),
        "accuracy": np.average(correct, weights=weight),
        "ece": ece,
        "mce": mce,
    }


def compute_sampling_probs(logits, temperature=1.0, top_k=None, top_p=1.0, min_p=0.0, order=None):
    return np.exp(compute_sampling_log_probs(logits, temperature, top_k, top_p, min_p, order))


def compute_sampling_log_probs(
    logits, temperature=1.0, top_k=None, top_p=1.0, min_p=0.0, order=None
):
    """Return one row's log-probabilities, applying each filter as docs/sampling.md defines it."""
    logits = to_float64_array(logits).copy()
    logits[logits <= -1e9] = -np.inf
    if temperature == 0 or top_k == 1:
        return np.where(np.arange(len(logits)) == logits.argmax(), 0, -np.inf)
    logits -= logits.max()
    filter_temperature = 1.0 if order == "temperature_last" else temperature
    ranks = len(logits) - np.searchsorted(np.sort(logits), logits, side="right")
    if top_k:
        logits[ranks >= top_k] = -np.inf
    if top_p < 1:
        descending_probs = np.sort(softmax(logits / filter_temperature))[::-1]
        mass_above = np.concatenate([[0], descending_probs.cumsum()])[ranks]
        logits[(mass_above >= top_p - 1e-6) & (ranks > 0)] = -np.inf
    probs = softmax(logits / filter_temperature)
    logits[probs < min_p * probs.max() * (1 - 1e-6)] = -np.inf
    return log_softmax(logits / temperature)


def apply_saved_scaler(content, logits):
    """Apply the JSON `content` of a saved scaler to unmasked logits, as docs/deploying.md says."""
    parameters = {name: np.array(value) for name, value in content["parameters"].items()}
    temperature, is_sigmoid = content["temperature"], content["task"] in ("binary", "multilabel")
    if content["method"] == "temperature":
        return logits / temperature
    if content["method"] == "affine":
        features, weight = (logits + parameters["shift"]) / temperature, parameters["weight"]
        if not is_sigmoid:
            features = np.log(softmax(features, axis=1) + np.exp(parameters["log_floor"]))
        offsets = features @ weight.T if weight.ndim == 2 else weight * features
        return features + offsets + parameters["bias"]

    gaps = (abs(logits) if is_sigmoid else logits.max(1, keepdims=True) - logits) / temperature
    slopes, last_knot = np.exp(parameters["log_slopes"]), parameters["last_knot"]
    knots = np.array([0, 0.5, 1.5, 4, last_knot])
    mapped_gaps = np.interp(gaps, knots, np.append(0, np.cumsum(slopes[:4] * np.diff(knots))))
    mapped_gaps += slopes[4] * last_knot * np.log(np.maximum(gaps / last_knot, 1))
    if is_sigmoid:
        return np.sign(logits) * mapped_gaps
    features = np.log([np.exp(-gaps / 2).sum(1), 0.1 + gaps.mean(1), 0.1 + gaps.std(1)]).T
    standardized = np.clip((features - parameters["centre"]) / parameters["spread"], -3, 3)
    return -np.exp(np.tanh(standardized @ parameters["weight"]))[:, None] * mapped_gaps
