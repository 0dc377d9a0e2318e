"""The check before step 1: a small model of the job's config, against plain transformers.

We run transformers' layers without knowing their family, so a layer may do something that packing
or a parallel layout breaks in silence. Every such job therefore first runs a small random model on
its own ranks, and is refused unless the results are transformers'.

`small_model.py` makes the model, its samples and the expected results. `trial.py` runs it in one
layout, `comparison.py` measures the difference, and `failures.py` deals with exceptions.
`check.py` is the entry point, and after a fault `alternatives.py` looks for a layout that works.
"""

from nemo_like.verify.startup.check import check_models, try_job_layout
from nemo_like.verify.startup.comparison import Fault, Verdict
from nemo_like.verify.startup.failures import Stranded

__all__ = ["Fault", "Stranded", "Verdict", "check_models", "try_job_layout"]
