"""NUTS with moves between partitions.

From the top down: `nuts` holds the settings and carries out the actions that `recovery` chooses. A `chain_group` runs
warm-up and sampling for each `chain`, using `adaptation`. `sampling_loop` compiles many transitions of a `kernel`,
which is either the `conditional_kernel` or the `marginal_kernel`. Both use `conditionals` and `moves`.
"""
