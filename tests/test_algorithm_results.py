"""What an algorithm's author gets for results, or requests, that the job cannot use as they are."""

import json

import numpy as np
import torch

from nemo_like.algorithms.api import Experience, Validation


def test_metrics_may_be_scalars_of_numpy_or_torch():
    metrics = {"val/a": np.float32(0.5), "val/b": np.int64(2), "val/c": torch.ones(()), "val/d": 3}
    for result in (Experience([], metrics), Validation(metrics)):
        assert json.dumps(list(result.metrics.values())) == "[0.5, 2.0, 1.0, 3]"
