"""Which device a launch leaves current."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.launching import ROOT
from userbuffers import native

# The real guard, on a runtime of two pretended GPUs. As in CUDA, setting a device makes its context.
PROGRAM = r"""
#include <cuda.h>
#include <cuda_runtime.h>
#include <cstdio>
#include <cstdlib>

int current = 0, contexts[2];
cudaError_t get_device(int* device) { return *device = current, cudaSuccess; }
cudaError_t set_device(int device) { return contexts[current = device] = 1, cudaSuccess; }
CUresult get_state(CUdevice device, unsigned*, int* active) { return *active = contexts[device], CUDA_SUCCESS; }
template <class... Rest>
cudaError_t look_up(const char*, void** function, Rest...) { return *function = (void*)get_state, cudaSuccess; }

#undef cudaGetDriverEntryPoint
#undef cudaGetDriverEntryPointByVersion
#define cudaGetDevice get_device
#define cudaSetDevice set_device
#define cudaGetDriverEntryPoint look_up
#define cudaGetDriverEntryPointByVersion look_up
#include "common/launch.cuh"

int main(int, char** arguments) {
  contexts[0] = atoi(arguments[1]);
  for (int launch = 0; launch < 2; ++launch) {
    const distfp8::OnStream on({1, 0});
    if (current != 1) return 1;
  }
  printf("device %d, contexts %d %d", current, contexts[0], contexts[1]);
}
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_launch_goes_back_only_to_a_device_that_has_a_context(tmp_path):
    (tmp_path / "guard.cu").write_text(PROGRAM)
    libraries = ROOT.joinpath(shutil.which("nvcc")).resolve().parents[1] / "lib"
    command = ["nvcc", "-std=c++17", f"-I{ROOT / 'csrc'}", f"-L{libraries}", "guard.cu", "-o", "guard"]
    subprocess.run(command, cwd=tmp_path, check=True)
    outputs = [subprocess.check_output([tmp_path / "guard", in_use], text=True) for in_use in "01"]
    assert outputs == ["device 1, contexts 0 1", "device 0, contexts 1 1"]


@pytest.mark.gpu
def test_a_new_threads_launch_makes_no_context_on_another_gpu():
    devices = range(torch.cuda.device_count())
    torch.ones(1, device=devices[-1])
    before = [torch._C._cuda_hasPrimaryContext(device) for device in devices]
    with ThreadPoolExecutor(1) as pool:
        address = pool.submit(native.kernels.allocate, 1024, devices[-1]).result()
    native.kernels.deallocate(address, devices[-1])
    assert address and [torch._C._cuda_hasPrimaryContext(device) for device in devices] == before
