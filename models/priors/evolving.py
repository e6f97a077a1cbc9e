"""A prior for tasks that are ordered in time."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import numpy as np
import numpyro
import numpyro.distributions as dist

from taskzoo.datasets import TaskData
from taskzoo.models.checks import check_count, check_positive, to_float
from taskzoo.models.equations import format_half_normal, format_normal, format_number
from taskzoo.models.field import Field, Links
from taskzoo.models.law import Law, Tasks
from taskzoo.models.priors.base import Hierarchical, sample_mean, sample_vector
from taskzoo.models.priors.fields import Autoregression, RandomWalk
from taskzoo.models.priors.sources import SLOPE_SCALING_SUFFIX, sample_loadings
from taskzoo.models.times import infer_time_type, read_times, require_distinct_times, to_time_spec


class Evolving(Hierarchical):
    """Time-varying coefficients: coef_t = mean + B s_t + e_t, where each component of s_t is a Markov process.

    With time gaps in units of the median gap between the fitted tasks, a component is

    - a random walk, s_t ~ N(s_previous, gap), that is N(0, 1) at the first fitted task; or
    - a stationary AR(1) process that is N(0, 1) at every time, with correlation persistence^gap between two times.

    Args:
        time: a column name, a mapping or Series by task, or the task labels listed in order. By default the labels
            themselves, which must then be numbers, dates or an ordered categorical.
        stationary: whether s_t is the AR(1) process instead of the random walk.
        rank: a number of latent factors, for which B holds Gaussian loadings as in `Subspace`. By default every
            coefficient evolves, and B B' is a covariance as in `SharedMean`.
        scatter: whether tasks also have idiosyncratic noise e_t ~ N(0, diag(shock^2)), independent over time.
        loading_scale: the prior scale of B, if `rank` is set.
        persistence_shape: the shape in persistence ~ Beta(persistence_shape, 1).
        mean_scale: the prior standard deviation of each entry of `mean`.
        covariance: "full" for B B' = diag(sd) R diag(sd), or "diagonal" for diag(sd^2).
        sd_scale: the scale of the half-normal priors of `sd` and `shock`.
        correlation: the concentration in R ~ LKJ(correlation).
        time_type: set by `resolve`, so that the times of new tasks are parsed like the fitted ones.
    """

    time: Any = eqx.field(static=True, converter=to_time_spec, default=None)
    stationary: bool = eqx.field(static=True, default=False, kw_only=True)
    rank: int | None = eqx.field(static=True, default=None, kw_only=True)
    scatter: bool = eqx.field(static=True, default=True, kw_only=True)
    loading_scale: float = eqx.field(converter=to_float, default=1.0, kw_only=True)
    persistence_shape: float = eqx.field(converter=to_float, default=2.0, kw_only=True)
    time_type: Any = eqx.field(static=True, default=None, kw_only=True)

    def __check_init__(self) -> None:
        check_positive(self, "loading_scale", "persistence_shape")
        if self.rank is not None:
            check_count(self, "rank")

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.time,) if isinstance(self.time, str) else ()

    def resolve(self, data: TaskData) -> Evolving:
        return self if self.time_type else replace(self, time_type=infer_time_type(self.time, data))

    def strip_metadata(self) -> Evolving:
        return replace(self, time=None, time_type=None)

    def link(self, data: TaskData, fitted: Links | None) -> Links:
        times = read_times(self.time, data, self.resolve(data).time_type)
        fitted_times = times if fitted is None else fitted.node_id
        if fitted is not None:
            times = np.r_[times, fitted_times]
        require_distinct_times(times, data)
        fitted_gaps = np.diff(np.sort(fitted_times))
        time_unit = np.median(fitted_gaps) if len(fitted_gaps) else 1.0
        order = np.argsort(times)
        gaps = np.diff(times[order]) / time_unit
        is_first = times == fitted_times.min()
        return Links.from_edges(order[:-1], order[1:], edge_values=gaps, node_values=is_first, node_id=times)

    def __call__(self, tasks: Tasks) -> Law:
        links = tasks.graph
        if self.rank is None:
            relative_scales = np.ones(tasks.n_inputs)
            base = self.sample_factor(np.eye(tasks.n_inputs))
        else:
            relative_scales = tasks.coefficient_scales
            base = sample_loadings(self.loading_scale, self.rank, tasks)
        field: Field
        if self.stationary:
            persistence = numpyro.sample("persistence", dist.Beta(self.persistence_shape, 1.0))
            field = Autoregression.from_links(links, base, persistence)
        else:
            field = RandomWalk.from_links(links, base)
        mean = sample_mean(self.mean_scale * relative_scales)
        scale = sample_vector("shock", dist.HalfNormal(self.sd_scale * relative_scales)) if self.scatter else None
        return Law(mean, scale=scale, field=field, sources=None if self.rank is None else "rotate")

    def equations(self) -> list[str]:
        lines = ["coef[t] ~ N(mean + B s[t], diag(shock^2))" if self.scatter else "coef[t] = mean + B s[t]"]
        if self.stationary:
            lines.append("s[t] ~ N(persistence^gap s[t-1], (1 - persistence^(2 gap)) I)")
            lines.append(f"persistence ~ Beta({format_number(self.persistence_shape)}, 1)")
        else:
            lines.append("s[t] ~ N(s[t-1], gap I)")
        hyperpriors = [format_normal("mean", self.mean_scale)]
        if self.scatter:
            hyperpriors.append(format_half_normal("shock", self.sd_scale))
        if self.rank is None:
            return [*lines, "s[first] ~ N(0, I)", *self.format_covariance_equations("B B'"), *hyperpriors]
        return [
            *lines,
            f"s[first] ~ N(0, I), factor scores of dimension {self.rank}",
            *(line + SLOPE_SCALING_SUFFIX for line in [format_normal("B", self.loading_scale), *hyperpriors]),
        ]
