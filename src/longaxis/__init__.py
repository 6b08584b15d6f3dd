"""Principal component analysis that is fast and never silently wrong.

Names are imported on first use, so that a program pays only for what it calls.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from typing import TYPE_CHECKING

__version__ = "0.2.0"

_MODULE_BY_NAME = {
    "PCA": "_estimators.pca",
    "IncrementalPCA": "_estimators.pca",
    "TruncatedSVD": "_estimators.truncated_svd",
    "KernelPCA": "_estimators.kernel_pca",
    "patch_sklearn": "_estimators.patch",
    "unpatch_sklearn": "_estimators.patch",
    "Plan": "_solvers.selection",
    "Accuracy": "_core.result",
    "Model": "_model.model",
    "fit_model": "_model.fitting",
    "Monitoring": "_model.monitoring",
    "Fault": "_model.history",
    "Contribution": "_model.history",
    "load": "_model.model",
    "analyze": "_analysis.analyze",
    "Analysis": "_analysis.analyze",
    "Adequacy": "_analysis.statistics",
    "evaluate": "_evaluation.evaluate",
    "steps": "_walkthrough.calculation",
    "Evaluation": "_evaluation.result",
    "Candidate": "_evaluation.scores",
    "HoldOut": "_evaluation.scores",
    "Verdict": "_evaluation.verdict",
    "ColumnScaler": "_evaluation.scaler",
    "Steps": "_walkthrough.calculation",
    "compress": "_compression.compress",
    "Compression": "_compression.result",
    "Chart": "_report.chart",
    "show_config": "_config",
    "InputError": "exceptions",
    "AccuracyWarning": "exceptions",
}
__all__ = [*_MODULE_BY_NAME, "pp"]

if TYPE_CHECKING:
    from longaxis._analysis.analyze import Analysis as Analysis
    from longaxis._analysis.analyze import analyze as analyze
    from longaxis._analysis.statistics import Adequacy as Adequacy
    from longaxis._compression.compress import compress as compress
    from longaxis._compression.result import Compression as Compression
    from longaxis._config import show_config as show_config
    from longaxis._core.result import Accuracy as Accuracy
    from longaxis._estimators.kernel_pca import KernelPCA as KernelPCA
    from longaxis._estimators.patch import patch_sklearn as patch_sklearn
    from longaxis._estimators.patch import unpatch_sklearn as unpatch_sklearn
    from longaxis._estimators.pca import PCA as PCA
    from longaxis._estimators.pca import IncrementalPCA as IncrementalPCA
    from longaxis._estimators.truncated_svd import TruncatedSVD as TruncatedSVD
    from longaxis._evaluation.evaluate import evaluate as evaluate
    from longaxis._evaluation.result import Evaluation as Evaluation
    from longaxis._evaluation.scaler import ColumnScaler as ColumnScaler
    from longaxis._evaluation.scores import Candidate as Candidate
    from longaxis._evaluation.scores import HoldOut as HoldOut
    from longaxis._evaluation.verdict import Verdict as Verdict
    from longaxis._model.fitting import fit_model as fit_model
    from longaxis._model.history import Contribution as Contribution
    from longaxis._model.history import Fault as Fault
    from longaxis._model.model import Model as Model
    from longaxis._model.model import load as load
    from longaxis._model.monitoring import Monitoring as Monitoring
    from longaxis._report.chart import Chart as Chart
    from longaxis._solvers.selection import Plan as Plan
    from longaxis._walkthrough.calculation import Steps as Steps
    from longaxis._walkthrough.calculation import steps as steps
    from longaxis.exceptions import AccuracyWarning as AccuracyWarning
    from longaxis.exceptions import InputError as InputError
else:

    def __getattr__(name: str) -> object:
        if name == "pp":
            return importlib.import_module("longaxis.pp")
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'longaxis' has no attribute {name!r}")
        module = importlib.import_module(f"longaxis.{_MODULE_BY_NAME[name]}")
        globals()[name] = getattr(module, name)
        return globals()[name]


def __dir__() -> list[str]:
    return __all__


class _PickledModuleFinder:
    """Finds the modules that stored pickles name. It is asked only after the regular finders."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("longaxis.") or name == "longaxis._migration":
            return None
        return importlib.import_module("longaxis._migration").find_module_spec(name)


sys.meta_path.append(_PickledModuleFinder)
