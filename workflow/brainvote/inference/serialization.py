"""The type tags and stored field names under which the model file stores a `Predictor`."""

from typing import Any

from numpy.typing import NDArray

from brainvote.experiment.combiners import StackingCombiner, VotingCombiner
from brainvote.experiment.execution import FittedClassifier
from brainvote.inference.predictor import Ensemble, OutlierDetector, Predictor
from brainvote.models.forest import ForestPredictor
from brainvote.models.mlp import MlpHead
from brainvote.models.neighbors import KnnPredictor
from brainvote.models.svm import KernelSvmPredictor
from brainvote.preprocessing.confound_regression import ConfoundRegressor, Quantizer
from brainvote.preprocessing.scaling import AffineTransformer, MedianImputer, Standardizer
from brainvote.tasks.classification import PlattCalibrator
from brainvote.utils.serialization import Codec, NamedArrays, RecordSchema

# The type tags and stored names are the file format. They never follow a Python rename.
SCHEMAS_BY_TAG: dict[str, RecordSchema[Any]] = {
    "Predictor": RecordSchema(Predictor, ("classifiers", "blends", "envelopes")),
    "Classifier": RecordSchema(
        FittedClassifier, ("groups", "columns", "model", "parameters", "pipelines", "calibration")
    ),
    "Blend": RecordSchema(Ensemble, ("members", "rule")),
    "Vote": RecordSchema(VotingCombiner, ("weights",)),
    "Stack": RecordSchema(StackingCombiner, ("coefficients",)),
    "Calibration": RecordSchema(PlattCalibrator, ("slopes", "intercepts")),
    "Envelope": RecordSchema(OutlierDetector, ("standardiser", "limit")),
    "Fill": RecordSchema(MedianImputer, ("medians",)),
    "Standardiser": RecordSchema(Standardizer, ("origin", "offset", "factor")),
    "Adjustment": RecordSchema(ConfoundRegressor, ("centre", "slopes", "sites", "shifts", "gains")),
    "Lattice": RecordSchema(Quantizer, ("columns", "origins", "steps")),
    "Linear": RecordSchema(AffineTransformer, ("matrix", "offset")),
    "KernelMachine": RecordSchema(
        KernelSvmPredictor, ("kernel", "support", "norms", "coefficients", "intercept")
    ),
    "LaterLayers": RecordSchema(MlpHead, ("activation", "weights", "biases")),
    "Trees": RecordSchema(ForestPredictor, ("nodes", "count")),
    "Neighbours": RecordSchema(KnnPredictor, ("points", "labels", "weights", "count")),
}


def serialize_predictor(predictor: Predictor) -> dict[str, NDArray[Any]]:
    """Return `predictor` as named arrays, in the format of the model file."""
    return Codec(SCHEMAS_BY_TAG).serialize(predictor)


def deserialize_predictor(arrays: NamedArrays) -> Predictor:
    """Rebuild the predictor for which `serialize_predictor` returned `arrays`."""
    return Codec(SCHEMAS_BY_TAG).deserialize(arrays)
