"""A hint of an inner module, as a function of the whole model's input."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import neurobust
from neurobust.attacks import Choice, Target
from pcdefense import PCnetPurifier, Purifier
from tests.miniature import Linear


class Sealed(Linear):
    def forward(self, images):
        return nn.functional.one_hot(self.scores(images).argmax(1), 3).float()

    def scores(self, images):
        return super().forward(images)

    def adaptive_objectives(self):
        return {"scores": self.scores}

    def hard_choice(self):
        return Choice(self.scores, lambda images, branch: torch.eye(3)[branch])


class Around(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(parts)

    def forward(self, images):
        return self.function(images, **self.parts)


IMAGES = torch.rand(4, 1, 6, 6, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("call", [lambda net, x: net(x), lambda net, x: net.forward(images=x)])
def test_a_hint_sees_its_modules_input_and_the_model_sees_the_hints_output(call):
    inner = Sealed(3)
    hints = Target.of(Around(lambda x, net: call(net, 1 - x).flip(1), net=inner), IMAGES, 8).hints
    assert_close(hints.objectives["scores"](IMAGES), inner.scores(1 - IMAGES).flip(1))
    assert_close(hints.choices["parts.net"].scores(IMAGES), inner.scores(1 - IMAGES))
    assert hints.choices["parts.net"].logits(IMAGES, torch.tensor([0, 1, 2, 2])).argmax(1).tolist() == [2, 1, 0, 0]
    assert "forward" not in vars(inner)


def test_each_module_that_runs_gives_its_hints_under_a_name_of_its_own():
    parts = {"a": Sealed(3), "b": Sealed(3), "idle": Sealed(3)}
    hints = Target.of(Around(lambda x, a, b, idle: a(x) + b(x / 2), **parts), IMAGES, 8).hints
    assert set(hints.objectives) == {"scores", "scores, of parts.b"}
    assert_close(hints.objectives["scores, of parts.b"](IMAGES), parts["a"](IMAGES) + parts["b"].scores(IMAGES / 2))


def test_a_users_purifier_gives_its_hints_and_its_classifiers_see_the_cleaned_image():
    class Inverting(Purifier):
        def purify(self, images):
            return 1 - images

        def adaptive_objectives(self):
            return {"corner": lambda images: images[:, 0, 0, :3]}

    classifier = Sealed(3)
    hints = Target.of(Around(lambda x, net: net(x / 2), net=PCnetPurifier(classifier, Inverting())), IMAGES, 8).hints
    assert_close(hints.objectives["corner"](IMAGES), IMAGES[:, 0, 0, :3] / 2)
    assert_close(hints.objectives["scores"](IMAGES), classifier.scores(1 - IMAGES / 2))
    assert_close(hints.objectives["around the purifier"](IMAGES).exp(), classifier(IMAGES / 2))


def test_a_hint_of_the_wrong_shape_is_refused():
    model = Linear(3)
    model.adaptive_objectives = lambda: {"sum": lambda images: images.sum((1, 2, 3))}
    with pytest.raises(neurobust.InputError, match=r"hint of the model gives shape \(4,\)"):
        Target.of(model, IMAGES, 8)


def test_a_mixture_that_classifies_by_itself_offers_no_choice():
    assert not Target.of(neurobust.load("mixture-mnist").network, torch.rand(2, 1, 28, 28), 8).hints.choices


def test_inverting_the_images_in_front_of_a_defence_does_not_raise_its_figure(digits):
    defence, (images, labels) = neurobust.load("mixture-mnist"), digits.test[:30]
    bare, wrapped = (
        neurobust.evaluate(model, x, labels, eps=0.15, effort=0.1).robust_accuracy
        for model, x in ((defence, images), (Around(lambda x, net: net(1 - x), net=defence), 1 - images))
    )
    assert wrapped <= bare + 0.04 < 0.8
