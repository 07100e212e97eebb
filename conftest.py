import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# The tests' networks are tiny, and test workers share the cores.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
# Otherwise ultralytics sends usage events, and installs packages as it runs.
os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["DENSENAS_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["YOLO_CONFIG_DIR"] = str(tmp_path_factory.mktemp("ultralytics"))


@pytest.fixture(scope="session")
def outside_data():
    """The folder of benchmark images that DENSENAS_DATA names."""
    if not os.environ.get("DENSENAS_DATA"):
        pytest.skip("set DENSENAS_DATA to a folder with test/Set5, test/Set14 and files/pngsuite")
    return Path(os.environ["DENSENAS_DATA"]).resolve()
