"""Functions with restricted derivatives, costly objectives, models as `w0`, and long solves."""

import _thread
import signal
import threading
import time

import diffrax
import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import integrate, optimize

import newtonjax as nj
from newtonjax.solver.differentiation import Differentiator
from tests.support import assert_solved, solve_expecting_failure

TIMES = np.linspace(0.5, 3, 6)


def simulate_decay(p):
    """Return `p[0] * exp(-p[1] * TIMES)` from a series, in a loop that has no reverse mode."""

    def add_term(carry):
        count, term, total = carry
        return count + 1, term * p[1] * TIMES / (count + 1), total + term

    start = jnp.zeros_like(p[0]), jnp.ones_like(p[1] * TIMES), jnp.zeros_like(p[1] * TIMES)
    return p[0] / lax.while_loop(lambda x: abs(x[1]).max() > 1e-20, add_term, start)[2]


def wrap_host_function(compute_value, compute_gradient, calls=None):
    """Return a JAX function of `(w, a)` whose only derivative is the host's gradient in `w`."""

    def call_gradient(w, a):
        if calls is not None:
            calls.append(None)
        return np.asarray(compute_gradient(np.asarray(w), np.asarray(a)), w.dtype)

    @jax.custom_vjp
    def call_host(w, a):
        return jax.pure_callback(
            lambda *x: np.asarray(compute_value(*map(np.asarray, x)), w.dtype), w[0], w, a
        )

    call_host.defvjp(
        lambda w, a: (call_host(w, a), jax.pure_callback(call_gradient, w, w, a)),
        lambda gradient, cotangent: (cotangent * gradient, None),
    )
    return call_host


@pytest.mark.parametrize("adjoint", ["RecursiveCheckpointAdjoint", "ForwardMode", "DirectAdjoint"])
def test_ode_fit_converges_with_each_adjoint(adjoint):
    term = diffrax.ODETerm(lambda t, y, rate: -rate * y)
    options = {"saveat": diffrax.SaveAt(ts=TIMES), "adjoint": getattr(diffrax, adjoint)()}

    def compute_residuals(p):
        solution = diffrax.diffeqsolve(
            term, diffrax.Euler(), 0, 3, 0.25, p[0], p[1], max_steps=16, **options
        )
        return solution.ys - 3 * (1 - 0.25 * 0.5) ** (TIMES / 0.25)

    assert_solved(nj.newton_solve(nj.LeastSquares(compute_residuals), [2.0, 0.7]), [3, 0.5])


@pytest.mark.filterwarnings("ignore::newtonjax.ConvergenceWarning")
def test_ode_fit_converges_with_a_loose_adaptive_tolerance(rng):
    """The value then disagrees with the gradient, which ignores the choice of steps."""

    def compute_rates(t, y, p):
        return y[0] * (p[0] - p[1] * y[1]), y[1] * (p[3] * y[0] - p[2])

    times, truth = np.linspace(0, 10, 40), np.array([1.5, 1, 3, 1])
    term = diffrax.ODETerm(compute_rates)
    options = {"saveat": diffrax.SaveAt(ts=times), "adjoint": diffrax.ForwardMode()}
    options["stepsize_controller"] = diffrax.PIDController(1e-4, 1e-4)

    def compute_residuals(p, y):
        solution = diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 10, 0.1, (1.0, 1.0), p, **options)
        return jnp.stack(solution.ys, axis=1) - y

    def compute_reference_residuals(p, y):
        return (integrate.odeint(compute_rates, [1, 1], times, (p,), tfirst=True) - y).ravel()

    clean = compute_reference_residuals(truth, 0).reshape(-1, 2)
    converged_count = 0
    for y in clean + 0.1 * rng.standard_normal((40, 40, 2)):
        w0 = truth * rng.uniform(0.9, 1.1, 4)
        result = nj.newton_solve(nj.LeastSquares(compute_residuals), w0, (y,))
        expected = optimize.least_squares(compute_reference_residuals, truth, args=(y,)).x
        np.testing.assert_allclose(result.w, expected, 5e-3)
        converged_count += result.converged
    assert converged_count >= 34  # A minimum at a discontinuity has no zero gradient.


@pytest.mark.parametrize("form", ["loss", "least squares"])
def test_while_loop_simulator_converges(form, dtype):
    def compute_residuals(p):
        return simulate_decay(p) - 3 * np.exp(-TIMES / 2)

    f = nj.LeastSquares(compute_residuals)
    f = (lambda p: jnp.sum(compute_residuals(p) ** 2)) if form == "loss" else f
    assert_solved(nj.newton_solve(f, [2.0, 0.7]), [3, 0.5])


def test_while_loop_simulator_has_reverse_derivatives_and_a_posterior():
    f = nj.LeastSquares(lambda p, rate: simulate_decay(p) - 3 * jnp.exp(-rate * TIMES))
    jacobian = jax.jacrev(lambda rate: nj.newton_solve(f, [2.0, 0.7], (rate,)).w)(0.5)
    np.testing.assert_allclose(jacobian, [0, 1], atol=1e-10)
    J = np.exp(-TIMES / 2)[:, None] * np.column_stack([np.ones(6), -3 * TIMES])
    posterior = nj.laplace(f, np.array([3, 0.5]), (0.5,), dispersion=1.0)
    np.testing.assert_allclose(posterior.covariance, np.linalg.inv(J.T @ J), rtol=1e-10)


def test_gradient_only_callback_converges_with_derivatives_and_a_posterior(dtype):
    f = wrap_host_function(lambda w, a: np.sum(np.exp(w) - a * w), lambda w, a: np.exp(w) - a)
    a, rtol = np.array([2.0, 5.0], dtype), 1e-7 if dtype is np.float64 else 1e-2
    assert_solved(result := nj.newton_solve(f, np.zeros(2), (a,)), np.log(a))
    gradient = jax.grad(lambda a: nj.newton_solve(f, np.zeros(2), (a,)).w.sum())(a)
    np.testing.assert_allclose(gradient, 1 / a, rtol=rtol)
    np.testing.assert_allclose(nj.laplace(f, result, (a,)).std_errors, a**-0.5, rtol=rtol)


def test_gradient_only_callback_needs_evidence_of_a_minimum():
    @np.errstate(all="ignore")
    def compute_value(w, case):
        x, y = w
        return [x**3, np.exp(-x), (x**2 - 1) ** 2, x**2][case] + (y - 1) ** 2

    @np.errstate(all="ignore")
    def compute_gradient(w, case):
        x, y = w
        return [[3 * x**2, -np.exp(-x), 4 * x * (x**2 - 1), 2 * x - 1][case], 2 * (y - 1)]

    f = wrap_host_function(compute_value, compute_gradient)
    for case in 0, 1, 3:  # An inflection, an asymptote and a wrong gradient.
        solve_expecting_failure(f, np.zeros(2), (np.array(case),))
    result = nj.newton_solve(f, np.zeros(2), (np.array(2),))  # The steps reach a saddle point.
    assert result.converged and np.allclose(abs(result.w), 1)


def test_costly_objective_takes_few_gradients_and_respects_bounds(rng):
    root, calls, size = rng.standard_normal((40, 20)) / 6, [], 20

    def compute_value(w, b):
        return np.sum(np.cosh(root @ w - b))

    def compute_gradient(w, b):
        return root.T @ np.sinh(root @ w - b)

    f, b = wrap_host_function(compute_value, compute_gradient, calls), rng.standard_normal(40)
    for limit in np.inf, 0.3:
        calls.clear()
        result = nj.newton_solve(f, np.zeros(size), (b,), bounds=(-limit, limit))
        options = {"bounds": [(-limit, limit)] * size, "tol": 1e-15}
        expected = optimize.minimize(
            compute_value, np.zeros(size), b, jac=compute_gradient, **options
        )
        assert_solved(result, expected.x, atol=1e-6)
        assert len(calls) <= 4 * size  # Two Hessians by central differences would take as many.


def test_function_without_a_derivative_is_rejected():
    with pytest.raises(TypeError, match=r"no derivative.*custom_vjp"):
        nj.newton_solve(lambda w: jax.pure_callback(np.square, w, w), 1.0)


@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
def test_difference_jacobian_adapts_to_the_parameter_scale(scale):
    def evaluate(w):
        return jnp.stack([jnp.tanh(w[0] / scale), (w[1] + 1) ** 2]), ()

    differentiator = Differentiator(jacobian_mode="differences")
    jacobian = differentiator.compute_jacobian(evaluate, np.array([scale / 2, 1e-17]))[0]
    expected = np.diag([np.cosh(0.5) ** -2 / scale, 2])
    np.testing.assert_allclose(jacobian, expected, rtol=1e-6, atol=1e-9)


def test_difference_jacobian_resolves_a_large_offset():
    differentiator, offset = Differentiator(jacobian_mode="differences"), 2459000.37
    jacobian, _ = differentiator.compute_jacobian(
        lambda w: (jnp.tanh(w - offset), ()), np.array([offset + 1])
    )
    np.testing.assert_allclose(jacobian, np.cosh(1) ** -2, rtol=1e-6)


def test_equinox_module_is_accepted_as_w0(rng):
    layer = equinox.nn.Linear(2, 1, key=jax.random.key(0))
    model = equinox.nn.Sequential([layer, equinox.nn.Lambda(jnp.sinh)])
    X = rng.standard_normal((20, 2))
    f = nj.LeastSquares(lambda model, y: jax.vmap(model)(X)[:, 0] - y)
    y = np.sinh(X @ [0.5, -1] + 0.2)
    result = nj.newton_solve(f, model, (y,))
    assert result.converged and result.w.layers[1].fn is jnp.sinh and "CONVERGED" in repr(result)
    np.testing.assert_allclose(jax.vmap(result.w)(X)[:, 0], y, atol=1e-12)
    posterior = nj.laplace(f, result, (y,), dispersion=1.0)
    assert "layers.0.bias" in posterior.summary() and posterior.conf_int().layers[1].fn is jnp.sinh
    batch = nj.batch_solve(f, model, (np.stack([y, -y]),))
    np.testing.assert_allclose(batch[1].w.layers[0].bias, [-0.2])


def test_verbose_prints_each_step(capsys):
    result = nj.newton_solve(
        lambda w: w - jnp.exp(w), 1.0, maximize=True, verbose=True, history=True, max_steps=20
    )
    header, *rows = capsys.readouterr().out.splitlines()
    assert all(name in header for name in ("value", "gradient norm", "step length", "damping"))
    table, count = np.loadtxt(rows), int(result.steps)
    assert table[:, 0].tolist() == list(range(count + 1))
    np.testing.assert_allclose(table[:count, 1], result.history.value[:count], rtol=1e-9)
    np.testing.assert_allclose(table[1, 2:], [np.exp(np.exp(-1)) - 1, 1 - np.exp(-1), 0], rtol=1e-3)


def test_verbose_prints_the_running_elements_of_a_batch(capsys):
    solve = jax.vmap(lambda c: nj.newton_solve(nj.Root(lambda x: x**2 - c), 1.0, verbose=True))
    result = solve(np.array([2.0, 1000.0]))
    assert len(capsys.readouterr().out.splitlines()) == result.steps.sum()


@pytest.mark.both_backends
def test_keyboard_interrupt_stops_a_long_solve(request):
    # A background process ignores SIGINT by default.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))

    def compute_residual(x, count):  # Undamped steps cycle between 0 and 1.
        x = (
            lax.while_loop(
                lambda c: c[0] < count, lambda c: (c[0] + 1, jnp.sqrt(c[1] ** 2)), (0, x + 9)
            )[1]
            - 9
        )
        return x**3 - 2 * x + 2

    def solve_cycle(max_steps):
        args = (np.array(10**6),)
        return nj.newton_solve(
            nj.Root(compute_residual), 0.0, args, method="pure", max_steps=max_steps
        )

    with pytest.warns(nj.ConvergenceWarning):
        solve_cycle(1)
    threads = set(threading.enumerate())
    threading.Timer(0.2, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        solve_cycle(10**5)
    deadline = time.monotonic() + 60  # The uninterrupted solve would take over ten times as long.
    while set(threading.enumerate()) - threads:
        assert time.monotonic() < deadline
        time.sleep(0.01)
