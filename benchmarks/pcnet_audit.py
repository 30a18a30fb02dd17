"""Audits an MNIST purifier on test images 1000 to 1999, at Linf 0.1 and L2 1.5.

python benchmarks/pcnet_audit.py pc.ckpt --data DIR --out runs/audit
"""

import argparse
from pathlib import Path

import neurobust
from neurobust.data import MNIST
from neurobust.evaluation import Subject


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--data", default="data")
    parser.add_argument("--out", type=Path, default=Path("runs/audit"))
    parser.add_argument("--norms", nargs="+", choices=MNIST.usual_eps, default=["linf", "l2"])
    parser.add_argument("--images", type=int, nargs=2, default=[1000, 2000], metavar=("FIRST", "END"))
    args = parser.parse_args()
    model, data, (first, end) = neurobust.load(args.checkpoint), MNIST(args.data), args.images
    subject = Subject(data=data.title, split=f"test {first} to {end - 1}", checkpoint=args.checkpoint)
    for norm in args.norms:
        report = neurobust.evaluate(
            model,
            *data.test_split[first:end],
            norm=norm,
            eps=data.usual_eps[norm],
            unlabelled=data.train_split.images,
            subject=subject,
            resume_dir=args.out / ".unfinished",
        )
        print(f"{report}\n\nReport: {report.save(args.out / norm)}\n", flush=True)


if __name__ == "__main__":
    main()
