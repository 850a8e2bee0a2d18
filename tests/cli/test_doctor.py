import json
import types

import pynvml
import pytest
from cuda.bindings import driver as cu

from rtkernels.cli import main

OK = cu.CUresult.CUDA_SUCCESS


@pytest.fixture
def doctor(cuda, capsys, monkeypatch):
    """On a machine whose NVML answers nothing."""

    def refuse(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    for name in ("nvmlInit", "nvmlDeviceGetMemoryInfo", "nvmlDeviceGetHandleByIndex"):
        monkeypatch.setattr(pynvml, name, refuse)
    monkeypatch.setattr(cu, "cuDriverGetVersion", lambda: (OK, 13000))
    monkeypatch.setattr(cu, "cuDeviceGetUuid", lambda _: (OK, types.SimpleNamespace(bytes=bytes(range(16)))))
    monkeypatch.setattr(cu, "cuMemGetInfo", lambda: (OK, 3 << 30, 8 << 30))
    return lambda: (main(["doctor", "--json"]), json.loads(capsys.readouterr().out)["checks"])


def test_it_describes_the_gpu_that_cuda_sees(doctor):
    status, checks = doctor()
    assert status == 0 and "GPU-00010203-0405-0607-0809-0a0b0c0d0e0f, 3.0 of 8.0 GiB free" in checks["gpu"]["found"]
    assert "a small tree came out right" in checks["kernels"]["found"]


def test_a_mistyped_prebuilt_folder_is_named(doctor, monkeypatch, tmp_path):
    monkeypatch.setenv("RTKERNELS_PREBUILT_DIRS", str(tmp_path / "typo"))
    cache = doctor()[1]["cache"]
    assert cache["state"] == "absent" and "typo is no folder" in cache["found"]


def test_it_fails_where_nothing_can_be_allocated(doctor, monkeypatch):
    def refuse(*_):
        return (cu.CUresult.CUDA_ERROR_NOT_SUPPORTED,)

    for name in ("cuMemAllocFromPoolAsync", "cuMemAlloc"):
        monkeypatch.setattr(cu, name, refuse)
    status, checks = doctor()
    assert status == 1 and checks["gpu"]["state"] == "broken" and "NOT_SUPPORTED" in checks["gpu"]["found"]
