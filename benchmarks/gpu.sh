#!/usr/bin/env bash
# The GPU tests and then the GPU benchmark, within ten minutes. Run it in an environment that has
# densenas[dev] and a CUDA build of torch.
set -euo pipefail
cd "$(dirname "$0")/.."
python -c "import torch; print(torch.cuda.get_device_name())"
timeout 200 python -m pytest --quiet -m gpu tests/training/test_gpu.py tests/shrinking
timeout 390 python -u benchmarks/speed.py --device cuda search derived schedule compile
