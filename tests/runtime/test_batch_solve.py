import re
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import newtonjax as nj
from newtonjax.runtime import chunks, threads
from tests.support import assert_solved, make_logistic_data


def test_batch_solve_of_memory_map_equals_vmap(rng, tmp_path, dtype):
    Xs, ys = make_logistic_data(rng, 50, 3, (103,))
    Xs[40, 2, 1] = np.nan
    np.save(tmp_path / "X.npy", Xs)
    model, mapped = nj.Logistic(l2=1.0), np.load(tmp_path / "X.npy", mmap_mode="r")
    with pytest.warns(nj.ConvergenceWarning, match="102 of 103"):
        result = nj.batch_solve(model, np.zeros(3), (mapped, ys), chunk_size=25)
    expected = jax.vmap(lambda *args: nj.newton_solve(model, np.zeros(3), args))(Xs, ys)
    np.testing.assert_array_equal(result.status, expected.status)
    np.testing.assert_allclose(result.w, expected.w, atol=100 * np.finfo(dtype).eps)


def test_batch_solve_reuses_program_for_short_last_chunk(compilations, capsys):
    def find_square_roots(batch_size, **options):
        root = nj.Root(lambda x, c: x * x - c)
        return nj.batch_solve(
            root, 1.0, (np.arange(1.0, batch_size + 1),), chunk_size=16, **options
        )

    find_square_roots(16)
    compilations.clear()
    assert_solved(find_square_roots(53, progress=True), np.sqrt(np.arange(1, 54)))
    assert not compilations
    assert "53/53" in capsys.readouterr().err


def test_interrupt_cancels_pending_sub_batches(monkeypatch):
    solved_counts, scatter_results = [], threads.scatter_results

    def scatter_results_and_interrupt(*args):
        solved_counts.append(len(args[-1].status))
        if len(solved_counts) == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return scatter_results(*args)

    monkeypatch.setattr(threads, "scatter_results", scatter_results_and_interrupt)
    monkeypatch.setattr(threads, "compute_sub_batch_size", lambda *args, **options: 50)
    # Restore the SIGINT handler, since a background job ignores SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with jax.default_device("cpu"), pytest.raises(KeyboardInterrupt):
        nj.batch_solve(
            lambda w, c: jnp.cosh(w - c), 0.0, (np.linspace(1, 2, 10**6),), backend="xla"
        )
    assert sum(solved_counts) < 10**6 / 2


@pytest.mark.both_backends
def test_progress_bar_advances_within_a_chunk(rng, monkeypatch):
    counts = []
    monkeypatch.setattr("newtonjax.codegen.launcher._POLL_SECONDS", 1e-4)
    monkeypatch.setattr("tqdm.auto.tqdm.update", lambda bar, count: counts.append(count))
    X, y = make_logistic_data(rng, 100, 4, (3000,))
    with jax.default_device("cpu"):
        nj.glm.fit_many(X[..., 1:], y, progress=True)
    assert len(counts) > 5 and sum(counts[:-1]) == 3000


def test_batch_solve_follows_in_axes():
    def compute_loss(w, centers, power, label):
        return jnp.sum((w - centers) ** 2) ** (power // 2), {label: w.sum()}

    centers, upper_bounds = np.array([[1.0, 2, 3], [4, 5, 6]]), [9.0, 9, 4]
    options = {
        "in_axes": (0, (1, None, None), (None, 0)),
        "bounds": (0, upper_bounds),
        "has_aux": True,
    }
    result = nj.batch_solve(compute_loss, np.zeros((3, 2)), (centers, 2, "sum"), **options)
    assert_solved(result, [[1, 4], [2, 5], [3, 4]])
    np.testing.assert_allclose(result.aux["sum"], [5, 7, 7])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((np.zeros((0, 5, 2)), np.zeros((0, 5))), "empty"),
        ((np.zeros((3, 5, 2)), np.zeros((4, 5))), r"'args\[0\]': 3, 'args\[1\]': 4"),
    ],
)
def test_batch_solve_rejects_empty_or_mismatched_batches(args, message):
    with pytest.raises(ValueError, match=message):
        nj.batch_solve("logistic", np.zeros(2), args)


def test_next_chunk_is_loaded_while_a_device_solves(monkeypatch):
    monkeypatch.setattr(chunks, "is_cpu_target_assumed", lambda: False)
    inputs, is_loaded = (
        chunks.BatchedInputs({"c": np.arange(6.0)}, {"c": 0}),
        threading.Semaphore(0),
    )
    read_chunk, is_overlapped = inputs.load_chunk, []

    def read_chunk_and_set_event(start, size):
        if start:
            is_loaded.release()
        return read_chunk(start, size)

    def solve_chunk(c):
        if len(is_overlapped) < 2:
            is_overlapped.append(is_loaded.acquire(timeout=30))
        return 2 * c

    inputs.load_chunk = read_chunk_and_set_event
    np.testing.assert_array_equal(chunks.map_chunks(solve_chunk, inputs, 2), 2 * np.arange(6))
    assert is_overlapped == [True, True]


def test_gpu_sub_batch_size_follows_memory_limit(monkeypatch, x64_off):
    def count_sub_batch_bytes(limit):
        monkeypatch.setattr("newtonjax.runtime.sub_batches.get_memory_limit", lambda: limit)
        solve_batch = jax.vmap(lambda X, y: nj.newton_solve("logistic", np.zeros(4), (X, y)))
        types = (jax.ShapeDtypeStruct((10**5, *x), np.float32) for x in [(999, 4), (999,)])
        program = jax.jit(solve_batch).trace(*types).lower(lowering_platforms=("cuda",)).as_text()
        sizes = set(map(int, re.findall(r"<(\d+)x999x4xf32>", program))) - {10**5}
        return max(sizes) * 999 * 4 * 4

    assert count_sub_batch_bytes(2**30) <= 2**30 / 16 < count_sub_batch_bytes(2**33) <= 2**33 / 16
