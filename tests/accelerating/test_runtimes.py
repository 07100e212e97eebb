import shutil
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import densenas

pytestmark = pytest.mark.usefixtures("fewer_bytes_are_faster")
needs_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="needs openvino")


def convolutions():
    """With weights of one sign and size, which overflow first."""
    model = nn.Sequential(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Conv2d(32, 16, 1))
    model[0].weight.data.uniform_(0.9, 1)
    return model.eval(), torch.rand(48, 16, 8, 8)


@pytest.mark.skipif(not shutil.which("valgrind"), reason="needs valgrind, which hides VNNI")
@pytest.mark.skipif("AVX512" not in torch.backends.cpu.get_cpu_capability(), reason="needs x86")
def test_the_file_is_right_without_vnni_unless_the_cpu_was_named(tmp_path):
    model, x = convolutions()
    np.save(tmp_path / "x.npy", x.numpy())
    for cpu in (None, "vnni"):
        densenas.export(model, x[:1], tmp_path / f"{cpu}.onnx", int8=x, max_drop=1, cpu=cpu)
    program = """import numpy, onnxruntime
for cpu in (None, "vnni"):
    session = onnxruntime.InferenceSession(f"{cpu}.onnx")
    numpy.save(f"{cpu}.npy", session.run(None, {"input": numpy.load("x.npy")})[0])"""
    command = ["valgrind", "--tool=none", "--quiet", sys.executable, "-c", program]
    subprocess.run(command, cwd=tmp_path, check=True, env={})
    expected = model(x).detach().numpy()
    safe, named = (np.abs(np.load(tmp_path / f"{n}.npy") - expected).max() for n in (None, "vnni"))
    assert safe < 0.02 * np.abs(expected).max() < named


@needs_openvino
def test_a_file_for_openvino_is_right_in_both_runtimes(tmp_path):
    model = nn.Sequential(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Conv2d(32, 16, 1)).eval()
    x, file = torch.randn(48, 16, 8, 8), tmp_path / "a.onnx"
    fast = densenas.accelerate(model, x, file, max_drop=0.5, runtime="openvino")
    assert (fast.runtime, fast.precision) == ("OpenVINO", "int8")
    made = onnxruntime.InferenceSession(file).run(None, {"input": x.numpy()})[0]
    expected = model(x).detach().numpy()
    assert (np.square(made - expected).mean((0, 2, 3)) < 0.25 * expected.var((0, 2, 3))).all()


@needs_openvino
def test_openvino_is_loaded_without_its_telemetry(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('telemetry was imported')")
    program = "from densenas.deploy.runtimes import RUNTIMES; RUNTIMES['openvino'].version()"
    program = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); {program}"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.skipif(bool(find_spec("openvino")), reason="openvino is installed")
def test_a_missing_openvino_is_named(tmp_path):
    with pytest.raises(densenas.DenseNASError, match="pip install openvino"):
        densenas.accelerate(*convolutions(), tmp_path / "a.onnx", runtime="openvino")
