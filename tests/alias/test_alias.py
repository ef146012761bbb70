"""How the alias gets in place, each time in a new interpreter."""

import textwrap

import pytest

from tests.installing import needs_mpi
from tests.launching import ALIASED, mpirun, python, together, torchrun

pytestmark = pytest.mark.slow
INSTALL = "import distfp8; distfp8.install_as_transformer_engine()\n"


def script(folder, text, name="script.py"):
    (folder / name).write_text(textwrap.dedent(text))
    return folder / name


def test_it_is_opt_in_and_has_only_what_we_have(tmp_path):
    text = """
        import importlib.metadata, importlib.util, pickle
        import distfp8, torch
        before = importlib.util.find_spec("transformer_engine")
        assert before is None or "distfp8" not in before.origin
        distfp8.install_as_transformer_engine()
        import transformer_engine_torch, transformer_engine.pytorch as te, transformer_engine
        distfp8.install_as_transformer_engine()
        from transformer_engine.common.recipe import DelayedScaling
        from transformer_engine.pytorch.fp8 import FP8GlobalStateManager as state
        assert transformer_engine.__version__ == importlib.metadata.version("transformer-engine") == "2.21.0"
        assert transformer_engine_torch.DType.kFloat8E4M3
        assert not hasattr(te, "ops")
        assert importlib.util.find_spec("transformer_engine.pytorch.cpp_extensions") is None
        from transformer_engine.pytorch import permutation, router
        assert te.moe_permute is permutation.moe_permute and router.fused_moe_aux_loss.__module__ == "distfp8.router"
        layer, recipe = pickle.loads(pickle.dumps((te.TransformerLayer(16, 32, 2), DelayedScaling(1, interval=1))))
        assert isinstance(layer, distfp8.TransformerLayer) and isinstance(layer.layernorm_mlp, te.LayerNormMLP)
        assert not isinstance(layer.layernorm_mlp, te.Linear) and not state.is_fp8_enabled()
        with te.fp8_autocast(fp8_recipe=recipe):
            assert state.is_fp8_enabled() and state.get_fp8_recipe().margin == 1
        te.tensor.mxfp8_tensor.MXFP8Tensor()
    """
    assert python(script(tmp_path, text))[1].endswith("does not implement Transformer Engine's MXFP8Tensor.\n")


def test_another_transformer_engine_is_never_hidden_silently(tmp_path):
    script(tmp_path, "OTHER = True", "transformer_engine.py")
    status, output = python(script(tmp_path, INSTALL + "import transformer_engine.pytorch"))
    assert status == 0 and f"stands in for the Transformer Engine at {tmp_path}" in output, output
    status, output = python(script(tmp_path, "import transformer_engine\n" + INSTALL))
    assert status == 1 and "transformer_engine was imported first" in output


@pytest.mark.parametrize("as_module", [False, True])
def test_a_script_keeps_its_arguments_imports_and_status_and_its_children_have_the_alias(
    tmp_path, monkeypatch, as_module
):
    script(tmp_path, "", "neighbour.py")
    text = """
        import subprocess, sys, neighbour
        subprocess.run([sys.executable, "-c", "import transformer_engine.pytorch as te; print(te.autocast)"])
        print(__name__, sys.argv[1:])
        sys.exit(7)
    """
    program = ["-m", script(tmp_path, text).stem] if as_module else [script(tmp_path, text)]
    monkeypatch.chdir(tmp_path if as_module else tmp_path.parent)
    status, output = python(*ALIASED, *program, "-m", "--help", "--", "a b")
    assert status == 7 and "<class 'distfp8." in output and "__main__ ['-m', '--help', '--', 'a b']" in output, output


@pytest.mark.parametrize("launcher", [torchrun, pytest.param(mpirun, marks=needs_mpi)])
def test_a_launcher_starts_it(tmp_path, launcher):
    text = """
        import distfp8, transformer_engine.pytorch as te
        group = distfp8.init_distributed(tp=2).get_group("tp")
        print(f"rows: {len(te.Linear(16, 48, tp_group=group, parallel_mode='column').weight)}")
    """
    status, output = together(launcher("a", 2, *ALIASED, script(tmp_path, text)))
    assert status == 0 and output.count("rows: 24") == 2, output
