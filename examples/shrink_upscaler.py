"""Shrink a trained upscaler by distillation, which needs neither its data nor its loss.

python examples/shrink_upscaler.py --out small.onnx

It trains a small RDN to have a teacher. With trained weights, the command line does the rest:

densenas derive --space examples/upscalers.py:RRDBNet --weights x2.pth --task distill --budget 50%
"""

import argparse
import itertools

import densenas

from upscalers import RDN


def main(steps: int, out: str) -> None:
    photographs = densenas.SuperResolution(scale=2)
    teacher = RDN(blocks=2, layers=4, channels=16, growth=16)
    densenas.retrain(teacher, photographs, steps=steps, optimizer="muon", lr=3e-3)

    pictures = [small for small, _ in itertools.islice(photographs.batches("all", seed=1), 208)]
    task = densenas.Distillation(teacher, pictures[:200], pictures[200:])
    small = densenas.shrink(teacher.cpu(), task, budget="50%", steps=steps // 2)
    print(small)
    print(f"Fine-tuned: {densenas.validate(small.model, task)['error']:.2%} from the teacher")
    densenas.export(small.model, task.example(), out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--out", default="small.onnx")
    arguments = parser.parse_args()
    main(arguments.steps, arguments.out)
