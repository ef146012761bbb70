"""distfp8's layers as functions of any tensors. All of autograd is here; the modules only own parameters."""

from distfp8.functional.attend import attention
from distfp8.functional.attention_arguments import Mask, ScoreMod
from distfp8.functional.grouped import grouped_linear
from distfp8.functional.mixture import experts
from distfp8.functional.norm import Norm, normalize
from distfp8.functional.projections import TensorParallel, linear, mlp
from distfp8.functional.vocabulary import cross_entropy, embedding
from distfp8.quantization.slots import ScalingState

__all__ = [
    "Mask",
    "Norm",
    "ScalingState",
    "ScoreMod",
    "TensorParallel",
    "attention",
    "cross_entropy",
    "embedding",
    "experts",
    "grouped_linear",
    "linear",
    "mlp",
    "normalize",
]
