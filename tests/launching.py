"""The real launchers, starting real commands."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
ALIASED = ("-m", "distfp8", "run")  # before a script that imports transformer_engine
# Open MPI 4 and 5 refuse root, and more ranks than cores, unless told otherwise.
MPI_VARIABLES = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


@contextlib.contextmanager
def running(command, device="cpu", **variables):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | MPI_VARIABLES | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | variables
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(list(map(str, command)), env=environment, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()  # which a launcher passes on to its ranks; a kill would leave them running


def together(commands, device="cpu", **variables):
    """The highest exit status, and all the output."""
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(running(command, device, **variables)) for command in commands]
        output = "".join(process.communicate(timeout=300)[0] for process in processes)
    return max(abs(process.returncode) for process in processes), output


def python(*arguments, device="cpu", **variables):
    return together([[sys.executable, *arguments]], device, **variables)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _on(host, *command):
    return ["env", f"USERBUFFERS_HOST_ID={host}", *command]


# Each gives the commands that run Python with these arguments on `each` ranks of every pretended host.


def torchrun(hosts, each, *arguments):
    meeting = [f"--nnodes={len(hosts)}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    program = [f"--nproc-per-node={each}", "--no-python", "--", sys.executable, *arguments]
    return [_on(host, *TORCHRUN, *meeting, f"--node-rank={node}", *program) for node, host in enumerate(hosts)]


def mpirun(hosts, each, *arguments):
    parts = [[":", "-n", each, *_on(host, sys.executable, *arguments)] for host in hosts]
    return [["mpirun", *[word for part in parts for word in part][1:]]]


def srun(hosts, each, *arguments):
    """Not Slurm itself, but the variables that it gives each task."""
    step = {"JOB_ID": free_port(), "STEP_ID": 0, "STEP_NUM_TASKS": len(hosts) * each, "STEP_NUM_NODES": len(hosts)}
    step["STEP_NODELIST"] = "127.0.0.[1-2]"
    tasks = [step | {"PROCID": rank, "LOCALID": rank % each} for rank in range(len(hosts) * each)]
    return [
        _on(hosts[task["PROCID"] // each], *(f"SLURM_{k}={v}" for k, v in task.items()), sys.executable, *arguments)
        for task in tasks
    ]
