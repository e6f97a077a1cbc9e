"""Gaussian Markov random fields, which couple tasks that are neighbors in time or on a graph."""

from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Int
from scipy import sparse

#: A block with fewer rows than this takes longer to dispatch than to factorize.
_MIN_BLOCK_SIZE = 16
#: The fraction of a node's degree that is added to keep a Laplacian positive definite in floating point.
_RELATIVE_JITTER = 1e-13


class Links(eqx.Module):
    """An undirected graph whose first nodes are the tasks, in task order. Any further nodes have no rows.

    Attributes:
        edge_source: one endpoint of each edge.
        edge_target: the other endpoint.
        edge_values: a value per edge that the prior defines, such as the time gap.
        node_values: a value per node that the prior defines.
        node_id: a number that identifies each node across sets of tasks, such as its time.
        bandwidth_order: each node's index in a bandwidth-reducing ordering.
        bandwidth: the largest difference between the indices of two neighbors in that ordering.
    """

    edge_source: Int[np.ndarray, " edge"]
    edge_target: Int[np.ndarray, " edge"]
    edge_values: Float[np.ndarray, " edge"]
    node_values: Float[np.ndarray, " node"]
    node_id: Float[np.ndarray, " node"]
    bandwidth_order: Int[np.ndarray, " node"]
    bandwidth: int = eqx.field(static=True)

    @classmethod
    def from_edges(
        cls,
        edge_source: np.ndarray,
        edge_target: np.ndarray,
        edge_values: np.ndarray,
        node_values: np.ndarray,
        node_id: np.ndarray,
    ) -> Self:
        """Return the graph with these attributes, in reverse Cuthill-McKee order.

        `edge_source`, `edge_target` and `edge_values` list each edge once. `node_values` and `node_id` have one entry
        per node.
        """
        from scipy.sparse.csgraph import reverse_cuthill_mckee

        edge_source = np.asarray(edge_source, int)
        edge_target = np.asarray(edge_target, int)
        entries = np.ones(len(edge_source))
        adjacency = sparse.csr_array((entries, (edge_source, edge_target)), shape=(len(node_id), len(node_id)))
        permutation = reverse_cuthill_mckee(adjacency + adjacency.T, symmetric_mode=True)
        bandwidth_order = np.argsort(permutation)
        index_differences = bandwidth_order[edge_source] - bandwidth_order[edge_target]
        distances = np.abs(index_differences)
        return cls(
            edge_source=edge_source,
            edge_target=edge_target,
            edge_values=np.asarray(edge_values, float),
            node_values=np.asarray(node_values, float),
            node_id=np.asarray(node_id, float),
            bandwidth_order=bandwidth_order,
            bandwidth=int(distances.max(initial=1)),
        )

    @property
    def n_nodes(self) -> int:
        return len(self.node_id)

    def sum_at_nodes(
        self, source_terms: Float[Array, "*batch edge"], target_terms: Float[Array, "*batch edge"]
    ) -> Float[Array, "*batch node"]:
        """Return each node's sum of `source_terms` over its outgoing edges and `target_terms` over incoming ones."""
        zeros = jnp.zeros((*source_terms.shape[:-1], self.n_nodes))
        return zeros.at[..., self.edge_source].add(source_terms).at[..., self.edge_target].add(target_terms)


class Field(eqx.Module):
    """A Gaussian Markov random field g, which adds `base g_t` to the coefficients of task t:

        -2 log p(g) = sum_edges edge_weight |g_source - g_target|^2 + sum_nodes node_weight . g_n^2 + constant.

    Attributes:
        links: the graph. Each node n has a vector g_n of length `rank`.
        base: the matrix that maps g_t to coefficients.
        edge_weight: the precision of the difference along each edge.
        node_weight: the additional precision of each node, optionally per component of g_n.
    """

    links: Links
    base: Float[Array, "input rank"]
    edge_weight: Float[Array, " edge"]
    node_weight: Float[Array, "#rank node"]

    @property
    def rank(self) -> int:
        return self.base.shape[1]

    def compute_diagonal(self) -> Float[Array, "#rank node"]:
        """Return the diagonal of the precision matrix: the precision of each value given all the others."""
        return (1 + _RELATIVE_JITTER) * self.links.sum_at_nodes(self.edge_weight, self.edge_weight) + self.node_weight

    def sum_neighbors(self, values: Float[Array, "rank node"]) -> Float[Array, "rank node"]:
        """Return the sum of `values` over each node's neighbors, weighted by `edge_weight`."""
        links = self.links
        return links.sum_at_nodes(
            self.edge_weight * values[:, links.edge_target], self.edge_weight * values[:, links.edge_source]
        )

    def compute_energy(self, values: Float[Array, "rank node"]) -> Array:
        """Return -log p(g) at g = `values`, without the normalizing constant."""
        return 0.5 * (values * (self.compute_diagonal() * values - self.sum_neighbors(values))).sum()

    def factorize(
        self, precision: Float[Array, "rank rank node"], information_vector: Float[Array, "rank node"]
    ) -> BlockTridiagonalCholesky:
        """Return the Gaussian proportional to p(g) times a potential at each node.

        The potential at node n is exp(information_vector_n . g_n - g_n' precision_n g_n / 2).
        """
        node_precision = precision + jnp.eye(len(information_vector))[..., None] * self.compute_diagonal()
        return BlockTridiagonalCholesky.from_precision(
            self.links, -self.edge_weight, node_precision, information_vector
        )

    def compute_marginal_covariances(self, precision: Float[Array, "rank rank node"]) -> Float[Array, "rank rank node"]:
        """Return each node's marginal covariance under `factorize(precision, 0)`.

        It is -2 times the gradient of the log integral with respect to that node's `precision`.
        """

        def compute_log_integral(precision: Array) -> Array:
            return self.factorize(precision, jnp.zeros_like(precision[0])).log_integral

        return -2 * jax.grad(compute_log_integral)(precision)

    def pad_to_nodes(self, values: Float[Array, "*batch task"]) -> Float[Array, "*batch node"]:
        """Return `values`, padded with zeros for the nodes that are not tasks."""
        return jnp.pad(values, [*[(0, 0)] * (values.ndim - 1), (0, self.links.n_nodes - values.shape[-1])])

    def factorize_prior(self, rank: int) -> BlockTridiagonalCholesky:
        """Return p(g) in factorized form, for `rank` components per node."""
        zeros = jnp.zeros((rank, rank, self.links.n_nodes))
        return self.factorize(zeros, zeros[0])

    def compute_log_normalizer(self) -> Array:
        """Return -log det(precision matrix) / 2. Components that share `node_weight` share one factorization."""
        distinct_count = len(self.node_weight)
        return self.factorize_prior(distinct_count).log_integral * (self.rank / distinct_count)


class BlockTridiagonalCholesky(NamedTuple):
    """A Gaussian over the nodes' values, represented by the Cholesky factor L of its precision matrix.

    In `bandwidth_order` the precision matrix is block tridiagonal, so the cost is linear in the number of nodes and
    quadratic in the bandwidth.
    """

    diagonal_blocks: Float[Array, "block size size"]
    #: The block of L to the left of each diagonal block.
    subdiagonal_blocks: Float[Array, "block size size"]
    #: L' mean.
    whitened_mean: Float[Array, "block size"]
    bandwidth_order: Int[np.ndarray, " node"]

    @classmethod
    def from_precision(
        cls,
        links: Links,
        edge_precision: Float[Array, " edge"],
        node_precision: Float[Array, "rank rank node"],
        information_vector: Float[Array, "rank node"],
    ) -> BlockTridiagonalCholesky:
        """Return the Gaussian on the graph `links` whose precision matrix times its mean is `information_vector`.

        That matrix has `node_precision` on its diagonal, and `edge_precision` times the identity between neighbors.
        """
        rank = len(information_vector)
        order = jnp.asarray(links.bandwidth_order)
        block_count = max(links.n_nodes // max(links.bandwidth, -(-_MIN_BLOCK_SIZE // rank)), 1)
        nodes_per_block = -(-links.n_nodes // block_count)

        endpoints = jnp.stack([order[links.edge_source], order[links.edge_target]])
        row = endpoints.max(0)
        column = endpoints.min(0)
        # Zero for an edge in a diagonal block, and one for an edge in a subdiagonal block.
        block_offset = row // nodes_per_block - column // nodes_per_block
        edge_blocks = jnp.zeros((2, block_count, nodes_per_block, nodes_per_block))
        edge_index = (block_offset, row // nodes_per_block, row % nodes_per_block, column % nodes_per_block)
        edge_blocks = edge_blocks.at[edge_index].add(edge_precision)
        diagonal, subdiagonal = (
            jnp.kron(blocks, jnp.eye(rank)[None]) for blocks in (edge_blocks[0] + edge_blocks[0].mT, edge_blocks[1])
        )

        # Padding nodes have unit precision, so they do not change the determinant.
        node_blocks = jnp.tile(jnp.eye(rank), (block_count * nodes_per_block, 1, 1))
        node_blocks = node_blocks.at[order].set(jnp.moveaxis(node_precision, -1, 0))
        node_blocks = node_blocks.reshape(block_count, nodes_per_block, rank, 1, rank)
        node_blocks = node_blocks * np.eye(nodes_per_block)[:, None, :, None]
        diagonal = diagonal + node_blocks.reshape(diagonal.shape)

        def eliminate_block(previous: tuple[Array, Array], blocks: tuple[Array, ...]) -> tuple[tuple, tuple]:
            previous_factor, previous_mean = previous
            diagonal_block, subdiagonal_block, information = blocks
            subdiagonal_factor = solve_triangular(previous_factor, subdiagonal_block.T, lower=True).T
            factor = jnp.linalg.cholesky(diagonal_block - subdiagonal_factor @ subdiagonal_factor.T)
            whitened_mean = solve_triangular(factor, information - subdiagonal_factor @ previous_mean, lower=True)
            return (factor, whitened_mean), (factor, subdiagonal_factor, whitened_mean)

        information_blocks = _split_into_blocks(information_vector, order, diagonal.shape[:2])
        initial = (jnp.eye(nodes_per_block * rank), jnp.zeros(nodes_per_block * rank))
        _, (diagonal_blocks, subdiagonal_blocks, whitened_mean) = jax.lax.scan(
            eliminate_block, initial, (diagonal, subdiagonal, information_blocks)
        )
        return cls(diagonal_blocks, subdiagonal_blocks, whitened_mean, links.bandwidth_order)

    @property
    def log_integral(self) -> Array:
        """The log integral of exp(information_vector . g - g' precision g / 2), minus that of exp(-g' g / 2)."""
        quadratic_term = 0.5 * (self.whitened_mean**2).sum()
        return quadratic_term - jnp.log(jnp.diagonal(self.diagonal_blocks, axis1=1, axis2=2)).sum()

    def transform_noise(self, noise: Float[Array, "rank node"]) -> Float[Array, "rank node"]:
        """Return mean + L'^-1 `noise`, which is a draw from this Gaussian if `noise` is standard normal."""

        def back_substitute(next_block_term: Array, blocks: tuple[Array, ...]) -> tuple[Array, Array]:
            diagonal_block, subdiagonal_block, whitened_block = blocks
            values = solve_triangular(diagonal_block, whitened_block - next_block_term, lower=True, trans=1)
            return values @ subdiagonal_block, values

        whitened = self.whitened_mean + _split_into_blocks(noise, self.bandwidth_order, self.whitened_mean.shape)
        blocks = (self.diagonal_blocks, self.subdiagonal_blocks, whitened)
        _, values = jax.lax.scan(back_substitute, jnp.zeros(whitened.shape[1]), blocks, reverse=True)
        return values.reshape(-1, len(noise))[self.bandwidth_order].T


def _split_into_blocks(values: Float[Array, "rank node"], order: np.ndarray | Array, shape: tuple[int, ...]) -> Array:
    """Return `values` with node n at index `order[n]`, padded with zeros and reshaped to `shape`."""
    return jnp.zeros(shape).reshape(-1, len(values)).at[order].set(values.T).reshape(shape)
