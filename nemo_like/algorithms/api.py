"""The public names for writing an algorithm of your own; see docs/add-an-algorithm.md.

Import them from here. The modules that define them are internal, and may move.
"""

from nemo_like.algorithms.base import Algorithm, Experience, RunContext, Validation
from nemo_like.algorithms.rollout_algorithm import RolloutAlgorithm
from nemo_like.config.algorithm import AlgorithmConfig, Needs, SamplingNeeds, TeacherNeeds
from nemo_like.config.fields import setting
from nemo_like.interfaces import (
    Batch,
    Divergences,
    Logprobs,
    Model,
    Models,
    Objective,
    Policy,
    Request,
    Sampler,
    Sampling,
    Targets,
    TargetValues,
    Trainer,
)
from nemo_like.metrics import Metric
from nemo_like.rollout.config import RolloutConfig
from nemo_like.rollout.groups import Group
from nemo_like.sample import Pair, Sample, SampleSet, Trajectory

__all__ = [
    "Algorithm",
    "AlgorithmConfig",
    "Batch",
    "Divergences",
    "Experience",
    "Group",
    "Logprobs",
    "Metric",
    "Model",
    "Models",
    "Needs",
    "Objective",
    "Pair",
    "Policy",
    "Request",
    "RolloutAlgorithm",
    "RolloutConfig",
    "RunContext",
    "Sample",
    "SampleSet",
    "Sampler",
    "Sampling",
    "SamplingNeeds",
    "TargetValues",
    "Targets",
    "TeacherNeeds",
    "Trainer",
    "Trajectory",
    "Validation",
    "setting",
]
