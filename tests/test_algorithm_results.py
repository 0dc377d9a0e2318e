"""What an algorithm's author gets for results, or requests, that the job cannot use as they are."""

import json
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from nemo_like.algorithms.api import Experience, Validation
from nemo_like.errors import UserError
from nemo_like.runtime.run_state import RunState
from nemo_like.training.best import BestStep
from nemo_like.training.ranks import make_models
from tests.harness import compose, trajectory


def test_metrics_may_be_scalars_of_numpy_or_torch():
    metrics = {"val/a": np.float32(0.5), "val/b": np.int64(2), "val/c": torch.ones(()), "val/d": 3}
    for result in (Experience([], metrics), Validation(metrics)):
        assert json.dumps(list(result.metrics.values())) == "[0.5, 2.0, 1.0, 3]"


def test_a_validation_metric_cannot_overwrite_one_of_training():
    with pytest.raises(UserError, match="train/loss must start with val/"):
        Validation({"train/loss": 1.0})


def test_a_declared_metric_that_validation_lacks_is_named():
    job = Mock(config=compose("model=tiny", "data.validation=v.jsonl", "checkpoint.best=val/loss"))
    with pytest.raises(UserError, match=r"checkpoint.best=val/loss is not among .*: val/los\."):
        BestStep(job, RunState("", "", "", {})).compare({"val/los": 1.0})


def test_a_frozen_model_that_is_not_loaded_is_explained():
    job = Mock(config=compose("model=tiny", "algorithm=grpo", "algorithm.kl_coef=0.1"))
    assert "reference" in make_models(job, Mock()).frozen
    frozen = make_models(job, Mock(), loads_frozen=False).frozen
    assert "reference" not in frozen
    with pytest.raises(UserError, match="task=eval loads none"):
        frozen["reference"]


def test_reading_another_ranks_tokens_is_explained():
    elsewhere = replace(trajectory([1], [2, 3]), sample=None)
    with pytest.raises(UserError, match="judge the text in a reward"):
        _ = elsewhere.completion_ids
