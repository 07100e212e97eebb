"""Running densenas as a user does."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass

import numpy as np
from PIL import Image

from densenas.training.tensor_files import load_checkpoint

TINY = ("--preset", "smoke", "--steps", 4)


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def refused(self, *words):
        """Exit status 2, and one or two lines with these words."""
        message = self.err[self.err.find("Error: ") :]
        assert (self.status, self.out) == (2, ""), self.err
        assert len(message.splitlines()) <= 2, message
        return all(word in message for word in words) or print(message)


def start(*arguments, launcher=(), **options):
    command = [sys.executable, *launcher, "-m", "densenas", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **pipes | options)


def wait_for_a_checkpoint(process, path, beyond=0):
    deadline = time.monotonic() + 120
    while not path.exists() or load_checkpoint(path)["step"] <= beyond:
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return load_checkpoint(path)["step"]


def write_pictures(folder, count=5, seed=0):
    folder.mkdir(parents=True)
    random = np.random.default_rng(seed)
    for number in range(count):
        coarse = Image.fromarray(random.integers(0, 256, (12, 12, 3), dtype=np.uint8))
        coarse.resize((72, 72), Image.Resampling.LANCZOS).save(folder / f"{number}.png")
    return folder


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
