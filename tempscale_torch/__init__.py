"""Exact temperature scaling, and temperature / top-p sampling, for PyTorch."""

# These imports run at first use (PEP 810), so `tempscale --help` does not import torch.
__lazy_modules__ = [
    "tempscale_torch.evaluation.cross_validation",
    "tempscale_torch.evaluation.functional",
    "tempscale_torch.evaluation.plot",
    "tempscale_torch.evaluation.report",
    "tempscale_torch.evaluation.thresholds",
    "tempscale_torch.fitting.result",
    "tempscale_torch.fitting.temperature.fit",
    "tempscale_torch.inference.collection",
    "tempscale_torch.metrics",
    "tempscale_torch.model_selection",
    "tempscale_torch.sampling.functional",
    "tempscale_torch.sampling.module",
    "tempscale_torch.scalers.adaptive",
    "tempscale_torch.scalers.affine",
    "tempscale_torch.scalers.factory",
    "tempscale_torch.scalers.temperature",
    "tempscale_torch.scaling",
]

import tempscale_torch.metrics as metrics  # noqa: F401

from .evaluation.cross_validation import CrossValidation
from .evaluation.functional import evaluate
from .evaluation.plot import plot_reliability
from .evaluation.report import CalibrationReport
from .evaluation.thresholds import Threshold, select_threshold
from .fitting.result import CalibrationWarning, FitResult, NoOptimumError
from .fitting.temperature.fit import fit_temperature
from .inference.collection import collect_logits
from .model_selection import cross_validate
from .sampling.functional import (
    SampleOutput,
    sample,
    sample_with_log_probs,
    sampling_probs,
    token_log_probs,
)
from .sampling.module import TokenSampler
from .scalers.adaptive import AdaptiveScaler
from .scalers.affine import AffineScaler
from .scalers.factory import load_scaler
from .scalers.temperature import TemperatureScaler
from .scaling import log_probs, scale_logits

__all__ = [
    "AdaptiveScaler",
    "AffineScaler",
    "CalibrationReport",
    "CalibrationWarning",
    "CrossValidation",
    "FitResult",
    "NoOptimumError",
    "SampleOutput",
    "TemperatureScaler",
    "Threshold",
    "TokenSampler",
    "collect_logits",
    "cross_validate",
    "evaluate",
    "fit_temperature",
    "load_scaler",
    "log_probs",
    "plot_reliability",
    "sample",
    "sample_with_log_probs",
    "sampling_probs",
    "scale_logits",
    "select_threshold",
    "token_log_probs",
]

__version__ = "0.3.0"
