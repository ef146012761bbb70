import contextlib

import pytest
import torch
from torch.utils._pytree import tree_leaves

from userbuffers import plan

GROUPS = [(0, 1), (0, 1, 2), (0, 1, 2, 3), (0, 2)]


def error(got, want):
    """‖got - want‖ / ‖want‖, and NaN if either holds one."""
    assert got.shape == want.shape, f"{got.shape} != {want.shape}"
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    difference = (got - want).norm()
    return 0.0 if difference == 0 else (difference / want.norm()).item()


def same_bits(got, want):
    return got.dtype == want.dtype and got.shape == want.shape and torch.equal(as_bytes(got), as_bytes(want))


def as_bytes(tensor):
    return tensor.detach().cpu().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


@contextlib.contextmanager
def without_plans():
    """Each pass runs its Python, once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "run", lambda function, config, tensors: function(config, tensors))
        yield


def opcheck(operation, args):
    """torch's schema test cannot compare FP8 inputs, so for those it is done here."""
    operation = getattr(torch.ops.distfp8, operation.__name__.lstrip("_").removesuffix(".default")).default
    tensors = [arg for arg in tree_leaves(args) if isinstance(arg, torch.Tensor)]
    if not any(tensor.is_floating_point() and tensor.element_size() == 1 for tensor in tensors):
        return torch.library.opcheck(operation, args)
    before, results = [tensor.clone() for tensor in tensors], operation(*args)
    assert all(same_bits(tensor, old) for tensor, old in zip(tensors, before))
    for result in tree_leaves(results):
        assert result is None or not any(torch._C._is_alias_of(result, tensor) for tensor in tensors)
    others = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    return torch.library.opcheck(operation, args, test_utils=others)
