"""BFGS against SciPy's."""

import numpy as np
from scipy.optimize import minimize, rosen, rosen_der

from taskzoo.inference.approximate.objective import minimize_bfgs


def test_bfgs_reaches_scipys_minimum_of_the_rosenbrock_function():
    start = np.array([-0.5, 0.5, 2.0])
    expected = minimize(rosen, start, jac=rosen_der, method="BFGS")
    minimizer, remaining_steps = minimize_bfgs(lambda x: (rosen(x), rosen_der(x)), start, 3 * expected.nit)
    assert remaining_steps > 0
    np.testing.assert_allclose(minimizer, expected.x, atol=5e-3)
