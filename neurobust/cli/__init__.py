"""The `neurobust` command. Each subcommand imports what it needs when it runs, so that `--help` is instant."""

import argparse
import errno
import sys
from collections.abc import Sequence

from neurobust.errors import InputError

_NO_ROOM_OR_RIGHT = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR, errno.EEXIST)
_STEPS = {
    "fit": "every stage of training",
    "pretrain": "OPL's pretraining",
    "finetune": "OPL's training on labels",
    "classifier": "training the PCnet paper's classifiers",
    "purifier": "fitting a purifier",
    "validate": "each evaluation",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="neurobust",
        description="Train brain-inspired defences against adversarial images, and measure how robust a classifier is.",
        epilog="Each command has its own --help.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("fit", help="train a model, as in: fit -c baseline/cnn-mnist")
    commands.add_parser("validate", help="attack a model and write a report, as in: validate --ckpt_path last.ckpt")
    commands.add_parser("flops", help="count what a fit would cost, as in: flops -c opl/pretrain-cifar10")
    demo = commands.add_parser("demo", help="train and attack three models on a bundled sample of MNIST")
    demo.add_argument("--out", default="runs/demo", help="folder to write; if it is in use, a number is added")
    report = commands.add_parser("report", help="compare runs, as HTML, Markdown, CSV and LaTeX")
    report.add_argument("paths", nargs="+", metavar="DIR", help="folders to search for report.json, or such files")
    report.add_argument("--out", default="runs/comparison", help="folder to write; if it is in use, a number is added")
    paper = commands.add_parser("reproduce", help="rerun a table of a paper, as in: reproduce opl/table-5")
    paper.add_argument("table", help="its name, such as opl/table-1 or pcnet/mnist; a miss lists them")
    paper.add_argument("--out", help="folder of the runs, runs/opl or runs/pcnet; finished ones are used again")
    paper.add_argument("--data.root", dest="data_root", metavar="DIR", help="where the data is")
    paper.add_argument("--seeds", type=int, help="models to train for each figure; the default is the paper's number")
    paper.add_argument("--dry_run", action="store_true", help="list the commands still to run, and the figures so far")
    for name, steps in _STEPS.items():
        paper.add_argument(f"--{name}", default="", metavar="'ARGS'", help=f"further arguments for {steps}")
    return parser


def _run(arguments: list[str]) -> None:
    if arguments[:1] in (["fit"], ["validate"], ["flops"]):
        from neurobust.cli.training import run

        run(arguments)
        return
    options = _parser().parse_args(arguments)
    if options.command == "reproduce":
        from neurobust.cli.reproduce import reproduce

        changes = {name: getattr(options, name) for name in _STEPS}
        reproduce(options.table, options.out, options.data_root, options.seeds, changes, options.dry_run)
        return
    from neurobust.storage.files import empty_folder

    if options.command == "demo":
        from neurobust.cli.demo import run_demo
    else:
        from neurobust.report import Comparison

        found = Comparison.find(options.paths)
    with empty_folder(options.out) as folder:
        comparison = run_demo(folder) if options.command == "demo" else found
        print(f"\n{comparison}\n\nReport: {comparison.save(folder)}")


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command. What the user can mend, such as a full disk, ends it with one message and status 2."""
    try:
        _run(list(sys.argv[1:] if arguments is None else arguments))
    except (InputError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in _NO_ROOM_OR_RIGHT:
            raise
        kept = ". All that had been saved is kept." if isinstance(error, OSError) else ""
        print(f"neurobust: error: {error}{kept}", file=sys.stderr)
        raise SystemExit(2) from None
