"""Multi-task averaging and related estimators (Feldman, Gupta and Frigyik, 2014), in closed form and without JIT."""

from taskzoo.models.averaging.coefficient_penalty import regression
from taskzoo.models.averaging.kernel_density import density
from taskzoo.models.averaging.linear import LinearFit
from taskzoo.models.averaging.local_regression import LocalLinearFit, local_linear
from taskzoo.models.averaging.output_penalty import output_regression
from taskzoo.models.averaging.task_means import means, means_from_summaries, model
from taskzoo.models.averaging.two_tasks import TwoTasks

__all__ = [
    "LinearFit",
    "LocalLinearFit",
    "TwoTasks",
    "density",
    "local_linear",
    "means",
    "means_from_summaries",
    "model",
    "output_regression",
    "regression",
]
