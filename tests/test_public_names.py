"""Every name that a release's manual or notebooks showed still imports. Add to these; never take one away."""

import pkgutil

import pytest

SHOWN = {
    "neurobust": "Classifier InputError Report.load evaluate load recorded",
    "neurobust.assets": "MNIST_SAMPLE",
    "neurobust.attacks": "Adaptive AdaptiveBPDA Attack AutoAttack BIM BPDA BranchSearch CarliniWagner Choice Distilled "
    "FGSM GaussianNoise PGD PixelFlips Square TorchAttack Transfer adversary.Adversary losses.margin",
    "neurobust.callbacks": "KNNProbe Robustness",
    "neurobust.data": "CIFAR10 CIFAR10C CIFAR100 CIFAR100C ImageFolder MNIST Npz augmentation.Augmentation",
    "neurobust.evaluation": "Subject corruption_accuracy",
    "neurobust.networks": "CNN FCnet ResNet",
    "neurobust.notices": "quiet_lightning",
    "neurobust.report": "Comparison ImageRows",
    "neurobust.storage": "SafeCheckpointIO",
    "opl": "AKOrN.from_reference AKOrNClassifier BYOLPretrain DynamicsPictures ResNetClassifier SimSiamPretrain "
    "XPhiNetPretrain dynamics.trace fast.memory.release pictures.save",
    "pcdefense": "BoxBlur FittedPurifier GaussianBlur MaxFilter MedianFilter MinFilter Mixture ModeFilter Noise PCnet "
    "PCnetPurifier Purifier SparseCoder Study Threshold",
}


@pytest.mark.parametrize("package", SHOWN)
def test_the_names_of_release_0_3_still_import(package):
    for name in SHOWN[package].split():
        found = pkgutil.resolve_name(f"{package}.{name}")
        assert callable(found) or found.is_file()
