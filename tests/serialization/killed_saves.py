"""Saves on two ranks, of which one is killed at its first step, then at its second, and so on until a save ends.

python killed_saves.py FOLDER BEFORE ASYNCHRONOUS VICTIM leaves FOLDER/0, FOLDER/1, ... as each kill left it.
A step is any call that changes the folder or syncs it, or any message between the ranks. The ranks are forked, so
that torch is imported once.
"""

import itertools
import os
import shutil
import signal
import sys
import threading
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import distfp8 as te
import distfp8.serialization.save  # before the forks

STEPS = {"open", "mkdir", "write", "flush", "fsync", "lockf", "replace", "unlink"}
MESSAGES = {"gather_object", "scatter_object_list", "_take", "arrive"}


def job(group, step):
    """Every number in it is `step`."""
    model = te.Linear(2, 4, parallel_mode="column", tp_group=group, bias=False, device="cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=step, momentum=0.5)
    torch.nn.init.constant_(model.weight, step)
    optimizer.state[model.weight]["momentum_buffer"] = model.weight.detach().clone()
    return model, optimizer


def step_in(folder):
    """That of all that the folder holds, or None if it has no checkpoint."""
    model, optimizer = job(None, 0)
    try:
        extra = te.load_sharded_checkpoint(folder, model, optimizer)
    except FileNotFoundError:
        return None
    tensors = torch.cat([model.weight, optimizer.state[model.weight]["momentum_buffer"]])
    (step,) = {extra["step"], optimizer.param_groups[0]["lr"], *tensors.flatten().tolist()}
    return step


def die_at(step):
    counter = itertools.count()

    def watch(frame, event, function):
        if event == "c_call":
            on_disk = type(function.__self__).__name__ in ("module", "BufferedWriter")
            counts = on_disk and function.__name__ in STEPS and in_save(frame)
        else:
            counts = event in ("call", "return") and frame.f_code.co_name in MESSAGES
        if counts and next(counter) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    def in_save(frame):
        return any(each.f_code.co_filename.endswith("folder.py") for each, _ in traceback.walk_stack(frame))

    threading.setprofile(watch)
    sys.setprofile(watch)


def run_rank(rank, store, action):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    action(rank)


def on_two_ranks(store, action):
    """Whether a rank was killed. The other is then killed too, wherever it has got to, as a launcher would."""
    children = []
    for rank in range(2):
        if not (child := os.fork()):
            try:
                run_rank(rank, store, action)
            except RuntimeError:  # gloo's, for the lost peer
                os._exit(2)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        children.append(child)
    codes = []
    while children:
        child, status = os.wait()
        children.remove(child)
        codes.append(os.waitstatus_to_exitcode(status))
        if codes[-1] == -signal.SIGKILL and children:
            os.kill(children[0], signal.SIGKILL)
    killed = -signal.SIGKILL in codes
    assert 1 not in codes and (killed or not any(codes)), codes
    return killed


def main(root, before, asynchronous, victim):
    def first(rank):
        if before == "dcp":
            dcp.save(te.sharded_state_dict(*job(dist.group.WORLD, 1)) | {"step": 1}, checkpoint_id=root / "before")
        else:
            te.save_sharded_checkpoint(root / "before", *job(dist.group.WORLD, 1), {"step": 1})

    def second(rank):
        state = job(dist.group.WORLD, 2)
        if rank == victim:
            die_at(step)
        te.save_sharded_checkpoint(root / str(step), *state, {"step": 2}, asynchronous=asynchronous).result()

    job(None, 0)  # an optimizer imports the compiler
    if before != "nothing":
        on_two_ranks(root / "store", first)
    for step in itertools.count():
        if before != "nothing":
            shutil.copytree(root / "before", root / str(step))
        if not on_two_ranks(root / f"store-{step}", second):
            break


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3] == "True", int(sys.argv[4]))
