"""Converts a document of format 1 to the records of format 2.

Format 1 has Python's class and field names, and unconstrained latents. For a built-in prior, the constrained values
and the coefficient distribution are recovered from the population that it also holds. The definitions here are those
of format 1, and must not follow later changes to the priors, so this module imports none of them.

A custom prior keeps its unconstrained latents, which its own code constrains on loading.
"""

from typing import Any

import numpy as np

from taskzoo.inference.storage.codec import Record
from taskzoo.inference.storage.schema import map_children

#: For each type of format 1, its record name and its renamed keys, as "old=new".
_RECORD_TYPES = {
    "HiddenLayer": "hidden_layer",
    "Scaling": "scaling centre=center",
    "Columns": "column_scaling centre=center",
    "Gaussian": "gaussian",
    "Bernoulli": "bernoulli",
    "Binomial": "binomial",
    "Poisson": "poisson",
    "Independent": "independent",
    "Pooled": "pooled",
    "SharedMean": "shared_mean",
    "TaskFeatures": "task_features",
    "Clusters": "clusters",
    "Gated": "gated",
    "DirichletProcess": "dirichlet_process",
    "Gamma": "gamma",
    "Normal": "normal",
    "NormalGamma": "normal_gamma",
    "Subspace": "subspace",
    "SparseSources": "sparse_sources",
    "SparseLoadings": "sparse_loadings",
    "Evolving": "evolving clock=time_type",
    "Graph": "graph",
    "Similarity": "similarity",
    "OwnPrior": "custom_prior",
    "NUTS": "nuts",
    "SVI": "svi",
    "EmpiricalBayes": "empirical_bayes",
    "TaskData": "data _schema=schema _table=table",
    "Schema": "data_schema",
    "Encoding": "encoding",
    "Links": "links first=edge_source second=edge_target by_edge=edge_values by_node=node_values place=node_id "
    "position=bandwidth_order",
    "Coordinates": "parameterization resolution=typical_standard_error slots=max_clusters",
    "Draws": "draws position=global_latents local=task_latents level=base_mean offsets=cluster_deviations "
    "scatter=random_effects",
    "Described": "population centres=cluster_means within=within_covariance total=total_covariance "
    "trend=feature_effects field=field_covariance sources=factor_scores unexplained=residual_variance "
    "latents=unplated_sites",
    "Spread": "covariance",
    "Diagnosis": "diagnosis",
    "Finding": "finding",
}
_FINITE_MIXTURES = ("clusters", "gated")
_LOW_RANK_SYMMETRIES = {"subspace": "rotate", "sparse_sources": "permute", "sparse_loadings": "permute"}


def migrate_from_v1(document: dict[str, Any]) -> Record:
    """Return the "fit" record of format 2 for the decoded format 1 `document`."""
    state = _rename_records(document)
    model = state["model"] | {"scaling": state["model"]["standardize"]}
    # Files from before minibatches lack this key.
    state["method"].fields.setdefault("batch", None)
    result = state["result"]
    is_custom = model["prior"].name == "custom_prior"
    latents = None if is_custom else _Posterior(model, result["draws"], result["described"]).build_latents()
    result |= {
        "population": result["described"],
        "latents": latents,
        "metrics": result["figures"],
        "log_importance_ratio": result["log_ratio"],
        "log_likelihood_ratio": result["cluster_gain"],
    }
    fields = {
        "model": Record("model", model),
        "row_count": state["n_rows"],
        "cluster_evidence": _recover_cluster_evidence(state["diagnosis"]),
        "parameterization": state["coordinates"],
        "result": Record("result", result),
        "new_tasks": _migrate_new_tasks(state["adapted"]) if "adapted" in state else None,
    }
    return Record("fit", state | fields)


def _rename_records(value: Any) -> Any:
    if not isinstance(value, Record):
        return map_children(_rename_records, value)
    name, *renames = _RECORD_TYPES[value.name].split()
    new_keys = dict(rename.split("=") for rename in renames)
    return Record(name, {new_keys.get(key, key): _rename_records(child) for key, child in value.fields.items()})


def _migrate_new_tasks(adapted: dict[str, Any]) -> Record:
    predictor = adapted["predictor"] | {"ancestor_index": adapted["predictor"]["origin"]}
    posterior = {
        "predictor": Record("predictor", predictor),
        "cluster_index": adapted["rest"]["slots"],
        "effective_sample_size": adapted["rest"]["effective_draws"],
        "factor_scores": adapted["rest"]["sources"],
    }
    fields = {
        "data": adapted["data"],
        "row_count": adapted["n_rows"],
        "posterior": Record("new_task_posterior", posterior),
    }
    return Record("new_tasks", fields)


def _recover_cluster_evidence(diagnosis: Record) -> str:
    """Return the evidence for clusters. With two or more components, a note reports any evidence but "clear"."""
    finding_names = {finding.fields["name"] for finding in diagnosis.fields["findings"]}
    if "weak clusters" in finding_names:
        return "weak"
    return "untested" if "identical within clusters" in finding_names else "clear"


class _Posterior:
    """The draws of a built-in prior in format 1."""

    def __init__(self, model: dict[str, Any], draws: Record, population: Record) -> None:
        self.model = model
        self.prior_name = model["prior"].name
        self.prior = model["prior"].fields
        self.draws = draws.fields
        self.population = population.fields
        self.draw_count, self.input_count = self.population["mean"].shape
        self.is_mixture = self.prior_name in (*_FINITE_MIXTURES, "dirichlet_process")
        self.has_rank = self.prior.get("rank") is not None
        self.is_clustered = self._select_clustered_inputs()
        self.sites = self.population["unplated_sites"] | self._recover_cluster_sites()

    def build_latents(self) -> Record:
        """Return the "latents" record."""
        distribution = self._build_distribution()
        task_sites = self._recover_task_sites()
        log_priors = {name: self._compute_log_prior(name, values) for name, values in self.sites.items()}
        if "hidden_span" in self.sites:
            span = self.sites["hidden_span"]
            rows, columns = span.shape[1:]
            log_determinant = np.linalg.slogdet(span @ span.mT)[1]
            log_priors["hidden_conditioning"] = (max(columns, rows + 20) - columns) * log_determinant / 2
        if (level_scale := distribution.fields["parameters"].get("level_scale")) is not None:
            z_scores = self.draws["base_mean"] / level_scale
            log_priors["level"] = -0.5 * (z_scores**2).sum(1)
        sites = {name: values for name, values in self.sites.items() if name != "concentration"}
        fields = {
            "sites": sites,
            "task_sites": task_sites,
            "log_priors": dict(sorted(log_priors.items())),
            "distribution": distribution,
        }
        return Record("latents", fields)

    def _select_clustered_inputs(self) -> np.ndarray:
        """Return whether each coefficient differs between clusters."""
        if self.prior.get("on") is None:
            return np.full(self.input_count, self.is_mixture)
        names = self.model["scaling"].fields["inputs"].fields["names"]
        if self.model["hidden"] is not None:
            names = [f"unit_{unit}" for unit in range(1, self.input_count)]
        return np.array(
            [any(name == on or name.startswith(f"{on}[") for on in self.prior["on"]) for name in ("intercept", *names)]
        )

    def _get_scales(self, setting: str, is_reduced: bool = False) -> np.ndarray:
        """Return the prior's `setting` for each coefficient. `is_reduced` divides by the root of the slope count."""
        scales = np.broadcast_to(self.prior[setting], self.input_count).copy()
        scales[1:] *= max(self.input_count - 1, 1) ** -0.5 if is_reduced else 1.0
        return scales

    @property
    def _has_sampled_mean(self) -> np.ndarray:
        return ~self.is_clustered | self.has_rank

    def _recover_cluster_sites(self) -> dict[str, np.ndarray]:
        sites = {"gate": self.population["gate"]} if self.prior_name == "gated" else {}
        if self.prior_name not in _FINITE_MIXTURES or self.prior["tied"]:
            return sites
        covariance = self.population["within_covariance"].fields
        sd = np.hypot(np.linalg.norm(covariance["factor"], axis=-1), covariance["scale"])
        if not self.is_clustered.all():
            return sites | {"cluster_sd": sd[..., self.is_clustered]}
        if self.prior["covariance"] == "full" and self.input_count > 1:
            # In a C-vine, a Cholesky entry is a partial correlation times the norm of the rest of its row.
            squares = covariance["factor"][..., ::-1] ** 2
            remaining_norms = np.sqrt(squares.cumsum(-1))[..., ::-1]
            rows, columns = np.tril_indices(self.input_count, -1)
            correlations = covariance["factor"][..., rows, columns] / remaining_norms[..., rows, columns]
            sites["partial_correlation"] = (correlations + 1) / 2
        return sites | {"sd": sd}

    def _recover_task_sites(self) -> dict[str, np.ndarray]:
        """Return the sites of the task plate. They are standard normal, so their unconstrained values are the same."""
        task_latents = self.draws["task_latents"]
        sites = {}
        if self.prior_name == "sparse_sources":
            sites["source_quantile"] = task_latents[:, : self.prior["rank"]].mT
        if self.model["likelihood"].fields.get("noise") == "per_task":
            sites["noise_offset"] = task_latents[:, -1]
        return sites

    def _build_distribution(self) -> Record:
        mean = np.zeros((self.draw_count, self.input_count))
        if "mean" in self.sites:
            mean[:, self._has_sampled_mean] = self.sites["mean"]
        covariance = self.population["within_covariance"].fields
        factor, scale = (
            part[:, 0] if part.shape[1] == 1 else part for part in (covariance["factor"], covariance["scale"])
        )
        if self.prior_name in _LOW_RANK_SYMMETRIES:
            factor = self.population["loadings"]
        parameters = {"mean": mean, "factor": factor, "scale": scale if scale.any() else None}
        parameters["trend"] = self.population["feature_effects"]
        structure = None
        base_index = np.zeros(0, int)
        if self.is_mixture:
            structure, mixture_parameters = self._recover_mixture(mean)
            parameters |= mixture_parameters
        elif self.population["field_covariance"] is not None:
            structure, field_parameters = self._recover_field()
            parameters |= field_parameters
        base_rank = self.draws["base_mean"].shape[1]
        if self.is_mixture and not self.has_rank:
            base_index = np.flatnonzero(self.is_clustered) * base_rank + np.arange(base_rank)
        elif structure is not None:
            base_index = np.arange(self.input_count * base_rank)
            parameters["base"] = parameters["base"].reshape(self.draw_count, -1)
        fields = {
            "parameters": {name: values for name, values in parameters.items() if values is not None and values.size},
            "structure": structure,
            "max_clusters": self.population["cluster_means"].shape[1],
            "base_index": base_index,
            "base_rank": base_rank,
            "factor_symmetry": _LOW_RANK_SYMMETRIES.get(self.prior_name, "rotate") if self.has_rank else None,
            "has_laplace_factors": self.prior_name == "sparse_sources",
        }
        return Record("distribution", fields)

    def _repeat(self, value: Any) -> np.ndarray:
        return np.broadcast_to(value, (self.draw_count, *np.shape(value))).astype(float, order="C")

    def _recover_mixture(self, mean: np.ndarray) -> tuple[str, dict[str, Any]]:
        """Return the type of the weights and the mixture's parameters, and add a fixed base mean to `mean`."""
        if self.prior_name in _FINITE_MIXTURES:
            separation = self._get_scales("separation")[self.is_clustered]
            level_scale = self._get_scales("mean_scale")[self.is_clustered] / separation
            parameters = {"base": self._repeat(separation), "level_scale": self._repeat(level_scale)}
            if self.prior_name == "gated":
                return "gate", parameters | {"gate": self.population["gate"]}
            return "dirichlet", parameters | {"concentration": self._repeat(self.prior["concentration"])}
        base = self.prior["base"].fields
        if self.has_rank:
            parameters = {"base": self.population["loadings"]}
        elif self.prior["base"].name == "normal":
            mean += self.is_clustered * base["mean"]
            parameters = {"base": self._repeat(np.broadcast_to(base["scale"], self.input_count)[self.is_clustered])}
        else:
            level_scale = np.ones(self.is_clustered.sum()) * base["mean_precision"] ** -0.5
            parameters = {"base": self.sites["base_precision"] ** -0.5, "level_scale": self._repeat(level_scale)}
        concentration = self.prior["concentration"]
        if isinstance(concentration, Record):
            parameters |= {f"concentration_{key}": self._repeat(value) for key, value in concentration.fields.items()}
        else:
            parameters["concentration"] = self._repeat(concentration)
        return "stick_breaking", parameters

    def _recover_field(self) -> tuple[str, dict[str, Any]]:
        """Return the type of the field and its parameters."""
        base = self.population["field_covariance"].fields["factor"]
        if self.prior_name == "graph":
            sd = np.diagonal(base, axis1=1, axis2=2)
            return "laplacian", {"base": base, "level_precision": (sd / self.prior["level_scale"]) ** 2}
        if self.prior["stationary"]:
            return "autoregression", {"base": base, "persistence": self.sites["persistence"]}
        return "random_walk", {"base": base}

    def _compute_log_prior(self, name: str, values: np.ndarray) -> np.ndarray:
        if name == "concentration":
            values = np.maximum(values, 1e-300)
        return self._get_site_distribution(name, values).logpdf(values).reshape(self.draw_count, -1).sum(1)

    def _get_site_distribution(self, name: str, values: np.ndarray) -> Any:
        from scipy import stats

        prior = self.prior
        match name:
            case "mean":
                return stats.norm(scale=self._get_scales("mean_scale", self.has_rank)[self._has_sampled_mean])
            case "sd":
                scales = self._get_scales("sd_scale", self.prior_name in _LOW_RANK_SYMMETRIES)
                return stats.halfnorm(scale=scales if values.shape[-1] == len(scales) else scales[~self.is_clustered])
            case "cluster_sd":
                return stats.halfnorm(scale=self._get_scales("sd_scale")[self.is_clustered])
            case "shock":
                return stats.halfnorm(scale=self._get_scales("sd_scale", self.has_rank))
            case "partial_correlation":
                size = int(np.sqrt(2 * values.shape[-1])) + 1
                shape = prior["correlation"] + (size - 2 - np.tril_indices(size, -1)[1]) / 2
                return stats.beta(shape, shape)
            case "trend" | "gate":
                return stats.norm(scale=prior[f"{name}_scale"])
            case "base_precision" | "concentration":
                gamma = prior["base" if name == "base_precision" else name].fields
                return stats.gamma(gamma["shape"], scale=1 / gamma["rate"])
            case "loading_noise":
                return stats.norm()
            case "loading_length":
                return stats.chi2(prior["rank"] - np.arange(values.shape[-1]))
            case "persistence":
                return stats.beta(prior["persistence_shape"], 1.0)
            case "shared":
                return stats.norm(scale=self.model["shared_scale"])
            case "noise":
                return stats.halfnorm(scale=self.model["likelihood"].fields["noise_scale"])
            case "noise_spread":
                return stats.halfnorm(scale=self.model["likelihood"].fields["spread_scale"])
            case "hidden_weights":
                return stats.norm(scale=self.model["hidden"].fields["weight_scale"] / np.sqrt(values.shape[-1]))
            case "hidden_bias":
                return stats.norm(scale=self.model["hidden"].fields["bias_scale"])
            case "hidden_span":
                return stats.norm(scale=max(values.shape[2], values.shape[1] + 20) ** -0.5)
        raise ValueError(f"No built-in model of format 1 has the site {name!r}.")
