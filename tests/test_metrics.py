"""How the values of a step's several updates become one."""

import math

from nemo_like.metrics import MetricLog


def test_each_metric_is_reduced_in_its_own_way():
    step = MetricLog()
    for value, weight in [(1, 1), (4, 3)]:
        update = MetricLog()
        update.add({"sum": value}, "sum")
        update.add({"max": value}, "max")
        update.add({"mean": value}, "mean")
        update.add({"target_mean": value}, "target_mean", weight)
        step.extend(update)
    assert step.reduced() == {"sum": 5, "max": 4, "mean": 2.5, "target_mean": 3.25}


def test_a_skipped_update_counts_only_if_all_were_skipped():
    log = MetricLog()
    log.add({"norm": math.nan}, "mean", weight=0)
    log.add({"norm": math.inf}, "mean", weight=0)
    assert math.isnan(log.reduced()["norm"])
    log.add({"norm": 2.0}, "mean")
    assert log.reduced() == {"norm": 2.0}
