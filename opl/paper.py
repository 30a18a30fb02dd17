"""The OPL paper's tables as data: the commands behind each figure, and the figure that it prints."""

from collections.abc import Iterator

from neurobust.papers import Evaluation, Figure, Model


def _model(name: str, pretrain: str | None, finetune: str) -> Model:
    """The arguments of `fit` for each stage. A model without pretraining has None."""
    if pretrain is None:
        return Model(name, "finetune", finetune)
    return Model(name, "finetune", f"{finetune} --model.pretrained", Model(name, "pretrain", pretrain))


def _variant(name: str, pretrain: int = 400, finetune: int = 400, both: str = "", first: str = "") -> Model:
    """OPL on CIFAR-10 with these epochs, and further arguments for both stages and for the first."""

    def stage(preset: str, epochs: int, more: str) -> str:
        return " ".join(filter(None, [f"-c {preset}", both, more, f"--trainer.max_epochs {epochs}" * (epochs != 400)]))

    first_stage = stage("opl/pretrain-cifar10", pretrain, first) if pretrain else None
    return _model(name, first_stage, stage("opl/finetune-cifar10", finetune, ""))


_OPL, _AKORN = _variant("OPL"), _variant("AKOrN", pretrain=0)
_OPL_100 = _model("OPL, CIFAR-100", "-c opl/pretrain-cifar100", "-c opl/finetune-cifar100")
_RESNET = _model("ResNet-50", None, "-c baseline/resnet50-cifar10")
_PHINET = _model("X-PhiNet + ResNet-50", "-c opl/pretrain-cifar10 -c opl/resnet50", _RESNET.arguments)
_V2 = _model("OPL by our recipe, not the paper's", "-c opl/pretrain-v2", "-c opl/finetune-v2")

_RAND = Evaluation("AutoAttack-rand", "-c eval/autoattack-rand")
_RAND_8 = Evaluation("AutoAttack-rand, 8 draws", "-c eval/autoattack-rand -c eval/draws-8")
_AUDIT = Evaluation("audit", "-c eval/audit")
_PGD = Evaluation("PGD, Linf", "-c eval/opl-pgd")
_PGD_L2 = Evaluation("PGD, L2", "-c eval/opl-pgd -c eval/l2")
_SQUARE = Evaluation("Square", "-c eval/opl-square")
_TRANSFER = Evaluation("transfer, Linf", "-c eval/opl-transfer --robustness.attacks.transfer.source", _RESNET)
_TRANSFER_L2 = Evaluation("transfer, L2", f"-c eval/l2 {_TRANSFER.arguments}", _RESNET)
_NOISE = Evaluation("Gaussian noise", "-c eval/gaussian-noise")
_CORRUPTED = Evaluation("CIFAR-10-C", "-c eval/cifar10c")


def _attacked(model: Model, clean: str | None, robust: str, seeds: int = 1) -> list[Figure]:
    """The paper's robust figure is the one that AutoAttack-rand logs. The two after it are the ones to trust."""
    return [
        Figure(model, _RAND, "clean", clean, seeds),
        Figure(model, _RAND, "AutoAttack-rand, as logged", robust, seeds),
        Figure(model, _RAND, "AutoAttack-rand", None, seeds),
        Figure(model, _AUDIT, "worst case", None, seeds),
    ]


_MAIN, _ALONE = _attacked(_OPL, "86.81", "76.63 ± 0.76", seeds=5), _attacked(_AKORN, "84.99", "64.98")


def _table_1() -> Iterator[Figure]:
    for figures in (_MAIN, _attacked(_OPL_100, None, "50.44")):
        yield from figures
        yield from (figure._replace(evaluation=_RAND_8, paper=None) for figure in figures[:3])


def _table_3() -> Iterator[Figure]:
    yield Figure(_OPL, _PGD, "clean", "86.81")
    for evaluation, row in ((_PGD_L2, "82.32 82.28 82.26 82.11"), (_PGD, "79.80 77.90 76.51 76.10")):
        for steps, paper in zip((10, 20, 50, 100), row.split(), strict=True):
            yield Figure(_OPL, evaluation, f"PGD-{steps}", paper)
    yield Figure(_OPL, _SQUARE, "Square", "81.81")
    yield Figure(_OPL, _AUDIT, "worst case")


def _table_4() -> Iterator[Figure]:
    for model, clean, linf, l2 in ((_AKORN, "84.99", "67.05", "76.32"), (_OPL, "86.81", "70.59", "78.52")):
        yield Figure(model, _TRANSFER, "clean", clean)
        yield Figure(model, _TRANSFER, "transfer", linf)
        yield Figure(model, _TRANSFER_L2, "transfer", l2)


def _table_6() -> Iterator[Figure]:
    for pretrain, finetune, n, t, clean, robust in (
        (400, 400, 2, 3, "86.81", "76.63"),
        (200, 400, 2, 3, "84.68", "69.56"),
        (400, 400, 2, 5, "65.36", "54.05"),
        (50, 50, 2, 5, "53.56", "46.54"),
        (400, 400, 4, 3, "92.06", "0.03"),
        (400, 100, 4, 3, "81.65", "4.01"),
        (400, 400, 4, 5, "92.10", "0.02"),
        (50, 50, 4, 5, "85.56", "0.04"),
        (50, 50, 4, 3, "87.35", "0.15"),
        (0, 500, 4, 3, "91.85", "0.05"),
    ):
        both = " ".join(["-c opl/n4"] * (n == 4) + ["-c opl/t5"] * (t == 5))
        yield from _attacked(_variant(f"{pretrain}/{finetune}, N {n}, T {t}", pretrain, finetune, both), clean, robust)


def _table_8() -> Iterator[Figure]:
    for method, first, epochs, clean, robust in (
        ("BYOL", "-c opl/byol", 200, "82.71", "58.57"),
        ("BYOL", "-c opl/byol", 400, "76.05", "46.15"),
        ("SimSiam", "-c opl/simsiam", 200, "84.22", "68.89"),
        ("SimSiam", "-c opl/simsiam", 400, "83.50", "74.80"),
        ("X-PhiNet", "", 200, "84.36", "68.79"),
        ("X-PhiNet", "", 400, "84.35", "76.56"),
    ):
        yield from _attacked(_variant(f"{method}, {epochs} epochs", epochs, first=first), clean, robust)


def _table_10() -> Iterator[Figure]:
    for kind, alone, opl in (
        ("brightness", "83.81", "86.20"),
        ("contrast", "78.36", "80.80"),
        ("elastic_transform", "79.94", "82.02"),
        ("pixelate", "83.59", "85.90"),
        ("jpeg_compression", "83.12", "84.74"),
        ("gaussian_noise", "82.12", "82.86"),
        ("shot_noise", "82.94", "83.88"),
        ("impulse_noise", "78.16", "78.59"),
        ("defocus_blur", "82.93", "84.79"),
        ("glass_blur", "77.47", "79.30"),
        ("motion_blur", "79.69", "81.37"),
        ("zoom_blur", "83.59", "86.06"),
        ("snow", "78.38", "80.83"),
        ("frost", "80.71", "84.19"),
        ("fog", "75.60", "77.59"),
        ("mean over corruptions", "80.69", "82.61"),
    ):
        yield from (Figure(_AKORN, _CORRUPTED, kind, alone), Figure(_OPL, _CORRUPTED, kind, opl))


def _table_11() -> Iterator[Figure]:
    early = "--model.orientation_ratio 0 --model.slow_momentum 0.995 --model.weight_decay 0"
    quarter = "--model.mse_ratio 0.25"
    for model, clean, robust in (
        (_variant("N 4, orientation 0, beta 0.995, no decay", both="-c opl/n4", first=early), "88.65", "0.62"),
        (
            _variant("deterministic, orientation 0, beta 0.995, no decay", both="-c opl/deterministic", first=early),
            "85.25",
            "76.81",
        ),
        (_variant("MSE 0.25, no decay", first=f"{quarter} --model.weight_decay 0"), "84.60", "76.08"),
        (_OPL, "87.20", "74.20"),
        (_variant("700 epochs", 700), "86.81", "77.66"),
        (_variant("MSE 0.25", first=quarter), "87.91 and 89.61", "75.85 and 30.13"),  # it has two such rows
        (_variant("MSE 0.1", first="--model.mse_ratio 0.1"), "87.79", "75.72"),
    ):
        yield from _attacked(model, clean, robust)


def _figure_3() -> Iterator[Figure]:
    """The paper draws the curves, and prints only where they start."""
    for model, clean in ((_OPL, "86.81"), (_AKORN, "84.99"), (_PHINET, "82.04"), (_RESNET, "82.17")):
        for deviation in (0, 0.02, 0.04, 0.06, 0.08, 0.1):
            yield Figure(model, _NOISE, f"noise {deviation:g}", None if deviation else clean)


TABLES: dict[str, list[Figure]] = {
    "opl/table-1": list(_table_1()),
    "opl/table-2": [*_ALONE, *_MAIN],
    "opl/table-3": list(_table_3()),
    "opl/table-4": list(_table_4()),
    "opl/table-5": [*_attacked(_RESNET, "82.17", "0.31"), *_attacked(_PHINET, "82.04", "0.17"), *_ALONE, *_MAIN],
    "opl/table-6": list(_table_6()),
    "opl/table-8": list(_table_8()),
    "opl/table-10": list(_table_10()),
    "opl/table-11": list(_table_11()),
    "opl/figure-3": list(_figure_3()),
    "opl/v2": _attacked(_V2, "86.81", "76.63 ± 0.76"),
}
