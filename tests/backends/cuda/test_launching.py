"""Operands, streams, results and errors, through a mock of the driver."""

import copy
import ctypes
import gc
import importlib.util
import pickle
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import mock_cuda
import numpy as np
import pytest
from gpu_programs import attention, sample_matrix
from mock_cuda import to_gpu, to_numpy

import sparsa as sa
from sparsa.backends.cuda import dlpack

A = sample_matrix()
X = np.random.default_rng(0).standard_normal((A.shape[1], 8)).astype(np.float32)
PRODUCT = A.to_numpy() @ X


@pytest.fixture
def cupy(mock):
    return sys.modules["cupy"]


def test_a_tensor_goes_there_and_back(mock):
    moved = A.to("cuda")
    assert isinstance(moved, sa.Tensor) and (A.device, moved.device) == ("cpu", "cuda:0")
    assert (moved.shape, moved.nnz, moved.dtype, moved.format) == (A.shape, A.nnz, A.dtype, A.format)
    assert A.to("cpu") is A and moved.to("cuda") is moved and "device='cuda:0'" in repr(moved)
    assert np.array_equal(moved.coords, A.coords) and np.array_equal(to_numpy(moved.values), A.values)
    assert np.array_equal(to_numpy(moved.T.to("cuda:1")), A.to_numpy().T)
    assert np.array_equal(to_numpy(moved.astype("float64") * 2), A.to_numpy() * 2)
    np.testing.assert_allclose(to_numpy(to_gpu(X).T @ moved.pattern.T), X.T @ A.pattern.to_numpy().T, atol=1e-5)


def test_a_pattern_and_its_transpose_move_once(mock):
    matrix = sample_matrix()
    moved, Q = matrix.to("cuda"), to_gpu(PRODUCT)
    moved.T @ Q
    mock.uploads.clear()
    matrix.T.to("cuda") @ Q
    assert mock.uploads == [matrix.values.nbytes]


def test_memory_is_given_back(mock):
    sa.jit(attention)(*map(to_gpu, (sample_matrix(), PRODUCT, X, X)))
    gc.collect()
    mock.cuCtxSynchronize()
    assert not mock.allocations and not mock.contexts and not mock.events


def test_a_call_runs_on_the_callers_stream_and_does_not_wait(mock, cupy):
    doubled = A.to("cuda") * 2  # queued on the default stream
    cupy.stream, mock.waits = 77, 0
    mock.launches.clear()
    result = doubled @ cupy.asarray(X)
    assert type(result) is cupy.ndarray and {stream for _, stream in mock.launches} == {77} and not mock.waits
    np.testing.assert_allclose(result.get(), 2 * PRODUCT, atol=1e-5)


def test_dropping_a_tensor_waits_for_nothing_and_frees_it_after_its_kernels(mock, cupy):
    moved, cupy.stream = sample_matrix().to("cuda"), 77
    result, mock.waits, held = moved @ cupy.asarray(X), 0, len(mock.allocations)
    del moved
    gc.collect()
    for stream in sorted(set(mock.queues) - {77}):
        mock.drain(stream)
    assert not mock.waits and len(mock.allocations) <= held - 3
    np.testing.assert_allclose(result.get(), PRODUCT, atol=1e-5)


def test_the_pool_keeps_freed_memory(mock):
    A.to("cuda")
    assert 0 < mock.threshold < mock.room


def test_a_module_that_does_not_load_gives_the_compilers_log(mock):
    mock.complaint = b"ptxas application ptx input, line 9; error"
    with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_PTX\nptxas application"):
        A.to("cuda") @ to_gpu(X)


def test_an_old_llvmlite_is_refused(monkeypatch):
    monkeypatch.setattr("llvmlite.__version__", "0.46.0")
    with pytest.raises(sa.SparsaError, match="upgrade it"):
        str(sa.jit(sa.sum).explain(A, target="sm_80").assembly)


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="NumPy writes no versioned capsules")
def test_a_read_only_array_is_read_and_never_written(mock, cupy):
    class ReadOnly:
        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, stream=None, max_version=None):
            view = dlpack.View(array.data.ptr, X.dtype, X.shape, (8, 1), array, is_read_only=True)
            return dlpack.write_capsule(view, 0, max_version)

    array = cupy.asarray(X)
    np.testing.assert_allclose(to_numpy(A.to("cuda") @ ReadOnly()), PRODUCT, atol=1e-5)
    with pytest.raises(ValueError, match="read-only"):
        sa.Parameter(ReadOnly())
    assert "dltensor_versioned" in repr(to_gpu(X).__dlpack__(max_version=(1, 0)))


def test_an_empty_array_is_exported():
    view = dlpack.read_capsule(dlpack.write_capsule(dlpack.View(0, X.dtype, (0, 8), (8, 1), None), 0), "x")
    assert (view.address, view.shape) == (0, (0, 8))


def test_a_call_waits_for_an_array_of_a_library_whose_stream_it_does_not_know(mock, cupy):
    class Other:
        def __init__(self, array):
            self.__class__.__dlpack_device__, self.__dlpack__ = array.__dlpack_device__, array.__dlpack__

    moved, operand = A.to("cuda"), Other(cupy.asarray(X))
    for _ in range(2):
        before, result = mock.clock, moved @ operand
        assert mock.clock > before  # so the kernel has run
    np.testing.assert_allclose(to_numpy(result), PRODUCT, atol=1e-5)


def test_the_manuals_examples_run(mock):
    """Those that need a GPU are marked `py`."""
    page, names = (Path(__file__).parents[3] / "docs" / "gpu.md").read_text(), {}
    blocks = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    for block in blocks:
        exec(block, names)
    assert len(blocks) == 3 and mock.launches


def test_only_item_waits_for_a_number(mock):
    moved = A.to("cuda")
    mock.waits = 0
    total = sa.sum(moved)
    scaled = moved / total
    assert (total.shape, total.device, mock.waits) == ((), "cuda:0", 0)
    assert total.item() == pytest.approx(A.values.sum(), rel=1e-5) and mock.waits == 1
    np.testing.assert_allclose(to_numpy(scaled), A.to_numpy() / A.values.sum(), rtol=1e-4)
    for convert in bool, float:
        with pytest.raises(TypeError):
            convert(total)


def test_numbers_sizes_and_patterns_do_not_recompile(mock):
    function = sa.jit(lambda A, X, scale, shift, flag: sa.where(flag, (A @ X) * scale + shift, 0))
    function(to_gpu(A), to_gpu(X), 1.0, np.int8(0), np.True_)
    before, loaded = sa.stats()["compiles"], len(mock.kernels)
    other = sample_matrix(20, 11, seed=4)
    result = function(to_gpu(other), to_gpu(X[:11]), -2.5, np.int8(-3), np.True_)
    np.testing.assert_allclose(to_numpy(result), other.to_numpy() @ X[:11] * -2.5 - 3, atol=1e-5)
    assert (sa.stats()["compiles"], len(mock.kernels)) == (before, loaded)
    with pytest.raises(ValueError, match="38"):
        function(to_gpu(A), to_gpu(X[:11]), 1.0, np.int8(0), np.True_)


@pytest.mark.parametrize(
    "view",
    [lambda x: x[1:305].reshape(38, 8), lambda x: x[:304].reshape(8, 38).T, lambda x: x.reshape(38, 16)[::-1, 3:11]],
    ids=["unaligned", "transposed", "sliced"],
)
def test_an_array_is_read_in_place(mock, cupy, view):
    flat, moved = np.arange(38 * 16, dtype=np.float32), A.to("cuda")
    moved @ cupy.asarray(X)
    np.testing.assert_allclose((moved @ cupy.asarray(flat).viewed(view)).get(), A.to_numpy() @ view(flat), atol=1e-2)
    assert len(mock.launches) == 2


def test_values_are_shared_with_their_library(mock, cupy):
    values = cupy.asarray(A.values)
    shared = A.pattern.to("cuda").with_values(values)
    mock.cuCtxSynchronize()
    mock.write(values.data.ptr, (3 * A.values).tobytes())
    np.testing.assert_allclose((shared @ cupy.asarray(X)).get(), 3 * PRODUCT, atol=1e-5)
    with pytest.raises(ValueError, match="values is on cpu"):
        shared.with_values(A.values)


def test_rows_and_batches_do_not_recompile(mock):
    array = to_gpu(X)
    for start in range(4):
        loaded = len(mock.kernels)
        for key in start, np.s_[start : start + 3], np.s_[..., np.int32(start)], np.s_[-2 - start :: -2, None, -1]:
            assert np.array_equal(to_numpy(array[key]), X[key])
        assert start < 2 or len(mock.kernels) == loaded
    with pytest.raises(IndexError, match="out of range"):
        array[len(X)]


@pytest.mark.parametrize("source", [A, sa.asarray(X), sa.asarray(X).T])
def test_patterns_and_deep_copies_are_operands(mock, source):
    tensor = to_gpu(source)
    assert to_numpy(sa.sum(tensor.pattern)) == source.nnz
    assert np.array_equal(to_numpy(copy.deepcopy(tensor) * 2), source.to_numpy() * 2)


def test_a_dense_tensor_is_not_converted(mock):
    with pytest.raises(sa.ScheduleError, match="converting a dense tensor has no GPU schedule"):
        to_gpu(X).asformat("csr")


def test_a_function_may_capture_operands(mock):
    moved = A.to("cuda")
    gradient = sa.grad(lambda X: sa.sum(moved @ X))(to_gpu(X))
    np.testing.assert_allclose(to_numpy(gradient), A.to_numpy().sum(0)[:, None] * np.ones(8), atol=1e-5)


def test_empty_operands_launch_no_empty_grid(mock):
    nothing = sa.from_coo(np.zeros((2, 0), int), np.zeros(0, "f"), shape=(0, 38)).to("cuda")
    assert to_numpy(nothing @ to_gpu(X)).shape == (0, 8) and sa.sum(nothing).item() == 0
    gradient = sa.grad(lambda X, ids: sa.sum(sa.take(X, ids)))(to_gpu(X), to_gpu(np.zeros(0, int)))
    assert not to_numpy(gradient).any()


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.bool_, np.float16, ml_dtypes.bfloat16])
def test_capsules_agree_with_pytorchs(dtype):
    torch = pytest.importorskip("torch")
    tensor = torch.ones(4, 6, dtype=getattr(torch, np.dtype(dtype).name))[1:, ::2]
    view = dlpack.read_capsule(tensor.__dlpack__(), "x")
    assert (view.address, view.dtype, view.shape, view.strides) == (tensor.data_ptr(), dtype, (3, 3), (6, 2))
    capsule = dlpack.write_capsule(view, 0)
    header = dlpack._Tensor.from_address(dlpack._pointer_in(capsule, b"dltensor"))
    assert header.device_type == 2
    header.device_type = 1  # the address is really the CPU's
    again = torch.from_dlpack(capsule)
    assert (again.data_ptr(), again.dtype, again.stride()) == (tensor.data_ptr(), tensor.dtype, (6, 2))


def test_a_result_is_shared_through_dlpack_after_its_kernel(mock):
    result = A.to("cuda") @ to_gpu(X)
    view = dlpack.read_capsule(result.__dlpack__(stream=9), "result")
    mock.drain(9)
    np.testing.assert_allclose(
        mock.bytes_at(view.address, PRODUCT.nbytes)[0].view("f").reshape(view.shape), PRODUCT, atol=1e-5
    )
    with pytest.raises(BufferError, match="only a dense tensor"):
        A.to("cuda").__dlpack__()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda D: D @ X, ValueError, "is on cpu, and another operand is on cuda:0"),
        (lambda D: A @ to_gpu(X), ValueError, "is on cpu, and another operand is on cuda:0"),
        (lambda D: D @ sa.asarray(X).to("cuda:1"), ValueError, "is on cuda:1, and another operand is on cuda:0"),
        (lambda D: sa.jit(lambda D: D @ X)(D), ValueError, "is on cpu"),
        (lambda D: sa.jit(lambda X: D @ X)(X), TypeError, "is on cuda:0"),
        (lambda D: D @ sa.Parameter(X.copy()), ValueError, "is on cpu"),
        (lambda D: D @ D.T, sa.ScheduleError, "no GPU schedule: it builds a new pattern"),
        (lambda D: D[to_gpu(np.arange(2))], sa.ScheduleError, "Python would have to read values"),
        (lambda D: sa.top_k(D.values, 2), sa.ScheduleError, "no GPU schedule: it builds a new pattern"),
        (lambda D: D.to_numpy(), TypeError, r'call its to\("cpu"\)'),
        (lambda D: D.to_scipy(), TypeError, r'call its to\("cpu"\)'),
        (lambda D: np.asarray(D.values), TypeError, r'call its to\("cpu"\)'),
        (lambda D: pickle.dumps(D), TypeError, r'call its to\("cpu"\)'),
        (lambda D: sa.matmul(D, to_gpu(X), out=np.zeros_like(PRODUCT)), TypeError, "is on cuda:0"),
        (lambda D: D.to("cuda:2"), ValueError, "there is no cuda:2; this machine has 2 GPUs"),
        (lambda D: D.to("tpu"), ValueError, "a device is"),
        (lambda D: D.item(), ValueError, "one element"),
    ],
)
def test_bad_input_gets_a_clear_error(mock, call, error, message):
    with pytest.raises(error, match=message) as raised:
        call(A.to("cuda"))
    assert isinstance(raised.value, sa.SparsaError) and not mock.contexts


def test_ids_and_offsets_fail_as_on_a_cpu(mock):
    ids = np.zeros((30, 20), np.int32)
    ids[14, 3], ids[29, 0] = 38, -1
    for function, arguments in (sa.take, (X, ids)), (sa.embedding_bag, (X, ids[0], np.array([0, 9, 5, 20]))):
        with pytest.raises(sa.SparsaError) as expected:
            function(*arguments)
        with pytest.raises(type(expected.value)) as raised:
            function(*map(to_gpu, arguments))
        assert str(raised.value) == str(expected.value)


def test_the_devices_limits_get_clear_errors(mock):
    operands = A.to("cuda"), to_gpu(X)
    mock.most_threads = 64
    with pytest.raises(sa.SparsaError, match="blocks of 128 threads is past the limits of cuda:0"):
        sa.matmul(*operands)
    mock.room = 100
    with pytest.raises(MemoryError, match="no room for 1,440 bytes"):
        sa.matmul(*operands)


@pytest.mark.parametrize(("capability", "target"), [((8, 6), "sm_86"), ((12, 0), "sm_90")])
def test_a_gpu_gets_the_newest_target_that_it_runs(mock, capability, target):
    mock.capability = capability
    assert f".target {target}" in sa.jit(sa.sum).explain(A.to("cuda")).assembly


def test_an_old_gpu_or_none_is_refused(mock, monkeypatch):
    mock.capability = 7, 5
    with pytest.raises(RuntimeError, match=r"compute capability 7\.5"):
        A.to("cuda")
    mock_cuda.forget_devices()
    mock.cuInit = lambda flags: (mock_cuda.Result.CUDA_ERROR_NO_DEVICE,)
    with pytest.raises(RuntimeError, match="found no GPU"):
        A.to("cuda")
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(ImportError, match=r'clone.*pip install "\.\[cuda\]"'):
        A.to("cuda")


def has_driver():
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


@pytest.mark.skipif(has_driver() or not importlib.util.find_spec("cuda"), reason="needs cuda-bindings and no driver")
def test_the_real_bindings_take_our_arguments_and_then_miss_the_driver(monkeypatch):
    """They convert their arguments before they look for the driver, so any other error is a wrong argument."""
    from cuda.bindings import driver as real

    with pytest.raises(sa.SparsaError, match="no NVIDIA driver was found"):
        A.to("cuda")
    mock, seen = mock_cuda.install(monkeypatch), {}
    handles = {tuple: real.CUfunction(1), str: real.CUmodule(1)}
    for name in (name for name in dir(mock) if re.match("cu[A-Z]", name)):
        method = getattr(mock, name)
        setattr(mock, name, lambda *given, name=name, method=method: (seen.update({name: given}), method(*given))[1])
    for name in "CUdevice_attribute", "CUmemPool_attribute", "CUjit_option", "cuuint64_t":
        setattr(mock, name, getattr(real, name))
    (sample_matrix().to("cuda") @ to_gpu(X)).__dlpack__(stream=9)
    sa.sum(sa.Parameter(X).to("cuda")).item()
    sa.tune(sa.sum, to_gpu(X), seconds=0)
    gc.collect()
    mock_cuda.forget_devices()
    assert len(seen) == 29
    for name, given in seen.items():
        with pytest.raises(RuntimeError, match=r"libcuda|driver|not found"):
            getattr(real, name)(*(handles.get(type(argument), argument) for argument in given))


def test_a_cpu_program_imports_nothing_for_gpus():
    script = "import sys, sparsa as sa; assert not [m for m in sys.modules if 'cuda' in m or 'nvptx' in m]"
    subprocess.run([sys.executable, "-c", script], check=True)
