"""The schema of saved format 2: the record types that a file may hold, and their keys.

Record names and keys belong to the format, and never change. When a class or an attribute is renamed, map the key to
the new attribute here as `key=attribute`. docs/saving.md describes the values.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from taskzoo.datasets import TaskData
from taskzoo.datasets.encoding import Encoding
from taskzoo.datasets.schema import Schema
from taskzoo.inference.approximate.empirical_bayes import EmpiricalBayes
from taskzoo.inference.approximate.svi import SVI
from taskzoo.inference.density.problem import Parameterization
from taskzoo.inference.draws import Draws
from taskzoo.inference.findings import Diagnosis, Finding
from taskzoo.inference.mcmc.nuts import NUTS
from taskzoo.inference.posterior.new_tasks import NewTaskPosterior
from taskzoo.inference.posterior.prediction import Predictor
from taskzoo.inference.result.constrained import ConstrainedDraws
from taskzoo.inference.result.method import Method, Result
from taskzoo.inference.result.population import LowRankCovariance, PopulationParameters
from taskzoo.inference.storage.codec import Record
from taskzoo.models import likelihoods, priors
from taskzoo.models.hidden import HiddenLayer
from taskzoo.models.model import Model
from taskzoo.models.priors.stored import StoredPrior
from taskzoo.models.scaling import ColumnScaler, Scaling
from taskzoo.models.similarity import Similarity


class CustomPriorPlaceholder(priors.Prior):
    """Holds the class name of a custom prior, whose code a file cannot store."""

    name: str

    def __call__(self, tasks: priors.Tasks) -> priors.Law:
        raise TypeError(f"The custom prior {self.name} has not been passed to tz.load.")


@dataclass(frozen=True, eq=False)
class SavedNewTasks:
    """What an adapted fit adds to its parent."""

    data: TaskData
    row_count: int
    posterior: NewTaskPosterior


@dataclass(frozen=True, eq=False)
class SavedFit:
    """The root record of a file."""

    model: Model
    method: Method
    data: TaskData
    #: The number of rows that were fitted, whether or not `data` holds them.
    row_count: int
    diagnosis: Diagnosis
    cluster_evidence: str
    parameterization: Parameterization
    links: priors.Links | None
    result: Result
    new_tasks: SavedNewTasks | None


class RecordType(NamedTuple):
    python_type: type
    #: The attribute behind each key.
    attributes: dict[str, str]
    #: Attributes that are not saved. They are None in a decoded object.
    unsaved: tuple[str, ...]


def _define_record(python_type: type, keys: str, unsaved: str = "") -> RecordType:
    attributes = {entry.split("=")[0]: entry.split("=")[-1] for entry in keys.split()}
    return RecordType(python_type, attributes, tuple(unsaved.split()))


_HIERARCHICAL = "covariance mean_scale sd_scale correlation"
_CLUSTERED = f"{_HIERARCHICAL} on shift trend_scale"
_LOW_RANK = "rank mean_scale loading_scale sd_scale"
_APPROXIMATION = "starts draws max_steps batch"

RECORD_TYPES = {
    "fit": _define_record(
        SavedFit, "model method data row_count diagnosis cluster_evidence parameterization links result new_tasks"
    ),
    "new_tasks": _define_record(SavedNewTasks, "data row_count posterior"),
    # The model.
    "model": _define_record(Model, "prior likelihood hidden scaling=standardize shared_scale"),
    "hidden_layer": _define_record(HiddenLayer, "units activation weight_scale bias_scale"),
    "scaling": _define_record(Scaling, "inputs shared features likelihood center scale"),
    "column_scaling": _define_record(ColumnScaler, "names center scale"),
    "gaussian": _define_record(likelihoods.Gaussian, "noise noise_scale spread_scale"),
    "bernoulli": _define_record(likelihoods.Bernoulli, ""),
    "binomial": _define_record(likelihoods.Binomial, "trials"),
    "poisson": _define_record(likelihoods.Poisson, "exposure"),
    "independent": _define_record(priors.Independent, "scale"),
    "pooled": _define_record(priors.Pooled, "mean_scale"),
    "shared_mean": _define_record(priors.SharedMean, _HIERARCHICAL),
    "task_features": _define_record(priors.TaskFeatures, f"{_HIERARCHICAL} trend_scale"),
    "clusters": _define_record(priors.Clusters, f"{_CLUSTERED} k tied separation concentration"),
    "gated": _define_record(priors.Gated, f"{_CLUSTERED} k tied separation gate_scale"),
    "dirichlet_process": _define_record(
        priors.DirichletProcess, f"{_CLUSTERED} concentration base scatter truncation rank loading_scale"
    ),
    "gamma": _define_record(priors.Gamma, "shape rate"),
    "normal": _define_record(priors.Normal, "mean scale"),
    "normal_gamma": _define_record(priors.NormalGamma, "shape rate mean_precision"),
    "subspace": _define_record(priors.Subspace, _LOW_RANK),
    "sparse_sources": _define_record(priors.SparseSources, _LOW_RANK),
    "sparse_loadings": _define_record(priors.SparseLoadings, _LOW_RANK),
    "evolving": _define_record(
        priors.Evolving, f"{_HIERARCHICAL} time stationary rank scatter loading_scale persistence_shape time_type"
    ),
    "graph": _define_record(priors.Graph, "similarity strength scatter level_scale sd_scale"),
    "similarity": _define_record(Similarity, "labels matrix from_edges"),
    "custom_prior": _define_record(CustomPriorPlaceholder, "name"),
    # The method.
    "nuts": _define_record(NUTS, "chains draws warmup target_accept max_depth sweeps max_thin"),
    "svi": _define_record(SVI, _APPROXIMATION),
    "empirical_bayes": _define_record(EmpiricalBayes, f"{_APPROXIMATION} hyperprior"),
    # The data.
    "data": _define_record(
        TaskData, "x shared_x features y task_index tasks classes n_dropped schema=_schema table=_table"
    ),
    "data_schema": _define_record(Schema, "task target inputs shared task_features"),
    "encoding": _define_record(Encoding, "column kind levels"),
    "links": _define_record(
        priors.Links, "edge_source edge_target edge_values node_values node_id bandwidth_order bandwidth"
    ),
    "parameterization": _define_record(Parameterization, "typical_standard_error axes max_clusters"),
    # The posterior.
    "result": _define_record(
        Result,
        "draws population latents=stored_draws chains stats findings metrics log_importance_ratio "
        "log_likelihood_ratio estimate",
        unsaved="problem",
    ),
    "draws": _define_record(
        Draws, "base_mean cluster_deviations labels random_effects coef", unsaved="global_latents task_latents"
    ),
    "latents": _define_record(ConstrainedDraws, "sites task_sites log_priors distribution"),
    "distribution": _define_record(
        StoredPrior, "parameters structure max_clusters base_index base_rank factor_symmetry has_laplace_factors"
    ),
    "population": _define_record(
        PopulationParameters,
        "cluster_means within_covariance mean total_covariance feature_effects gate shared hidden noise "
        "field_covariance loadings factor_scores residual_variance unplated_sites=latents",
    ),
    "covariance": _define_record(LowRankCovariance, "factor scale"),
    "new_task_posterior": _define_record(
        NewTaskPosterior, "predictor cluster_index effective_sample_size factor_scores"
    ),
    "predictor": _define_record(Predictor, "coef noise ancestor_index", unsaved="model population"),
    "diagnosis": _define_record(Diagnosis, "findings figures"),
    "finding": _define_record(Finding, "kind name message remedy"),
}
_RECORD_NAMES = {record_type.python_type: name for name, record_type in RECORD_TYPES.items()}


def to_records(value: Any) -> Any:
    """Return `value` with a `Record` in place of each object whose type is in `RECORD_TYPES`."""
    if (name := _RECORD_NAMES.get(type(value))) is not None:
        attributes = RECORD_TYPES[name].attributes
        return Record(name, {key: to_records(getattr(value, attribute)) for key, attribute in attributes.items()})
    return map_children(to_records, value)


def from_records(value: Any) -> Any:
    """Return `value` with each `Record` built by its type's constructor."""
    if not isinstance(value, Record):
        return map_children(from_records, value)
    record_type = RECORD_TYPES[value.name]
    arguments = {attribute: from_records(value.fields[key]) for key, attribute in record_type.attributes.items()}
    return record_type.python_type(**arguments, **{name: value.fields.get(name) for name in record_type.unsaved})


def map_children(function: Any, value: Any) -> Any:
    """Return the tuple or dict `value` with `function` applied to each item, and any other `value` as it is."""
    if type(value) is tuple:
        return tuple(map(function, value))
    if type(value) is dict:
        return {key: function(item) for key, item in value.items()}
    return value
