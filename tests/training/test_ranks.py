import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import torch

from commands import start, wait_for_a_checkpoint, write_pictures
from toys import assert_same_state

WORKER = Path(__file__).with_name("rank_worker.py")
TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1")
TORCHRUN += ("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def test_two_ranks_give_the_alpha_and_weights_of_one_process(tmp_path):
    environment = os.environ | LOOPBACK | {"PYTHONPATH": str(WORKER.parents[1])}
    subprocess.run([sys.executable, *TORCHRUN, WORKER, tmp_path], env=environment, check=True)
    alone = [runpy.run_path(str(WORKER))["searched"](order) for order in (1, 2)]
    assert not alone[0]["blocks.0.layer3.alpha"].allclose(alone[1]["blocks.0.layer3.alpha"])
    for rank in (0, 1):
        assert_same_state(torch.load(tmp_path / f"{rank}.pt"), alone, rtol=1e-8, atol=1e-10)


def test_two_ranks_resume_after_a_kill(tmp_path):
    command = ("run", "--preset", "smoke", "--set", "search.steps=100", "--set", "retrain.steps=4")
    command += ("--order", 2, "--data", write_pictures(tmp_path / "pictures"), "--device", "cpu")

    def launch(run):
        return start(
            *command, "--run-dir", tmp_path / run, launcher=TORCHRUN, env=os.environ | LOOPBACK
        )

    process = launch("broken")
    wait_for_a_checkpoint(process, tmp_path / "broken/search/checkpoint.safetensors")
    workers = subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True, check=True)
    for worker in workers.stdout.split():
        os.kill(int(worker), signal.SIGKILL)
    process.communicate()
    assert not (tmp_path / "broken/search/result.json").exists()
    (out, err), _ = launch("broken").communicate(), launch("whole").communicate()
    assert (err.count("Resuming from"), out.count("Model:")) == (1, 1), err
    broken, whole = (
        (tmp_path / run / "threshold-0.1/retrained.safetensors").read_bytes()
        for run in ("broken", "whole")
    )
    assert broken == whole
