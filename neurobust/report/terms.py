"""What the words on a page mean. Each section shows the entries for the words that it uses."""

import re
from collections.abc import Collection

from neurobust.report.record import Budget, Evaluation

SINGLES = """Each evaluation links to its report, and the one in bold gives the model's row above. Beneath it are its
attacks: each alone, or, where the name begins with "after", the worst case up to that stage."""

_NORMS = {
    "linf": "No pixel value may change by more than {}",
    "l2": "The Euclidean length of the change to an image is at most {}",
    "l1": "The absolute changes to an image's pixel values add up to at most {}",
}
_ROBUST = """The share of images that stay right under the worst change that any attack found. A stronger attack can
only lower it."""
_INTERVAL = "Wilson's interval. It covers the choice of images, and not a stronger attack or another training seed."
_SUCCESS = "The share of images that the model assigns to the class that the attacker chose."
_LEAST = """Half of the images are wrong after a change of this size or less. One that is wrong already counts as 0. A
stronger search can only lower it."""
_MASKING = "A model's gradient misleads the attacks that follow it, so that it seems harder to fool than it is."
_COLUMNS = {
    "robust %": f"{_ROBUST} Each row gives the lowest among that model's evaluations, and its clean accuracy there.",
    "target success %": f"{_SUCCESS} It ranks the models. Each row gives the highest among that model's evaluations.",
    "median least change": _LEAST,
    "corrupted %": "The mean accuracy over kinds and severities of corruption.",
    "p against the leader": """How often chance alone would give a gap this large, by a paired permutation test on each
        image's result. It is given only for the same images, and is not corrected for the number of rows.""",
    "runs": "Evaluations that differ only in their seeds. Figures are their mean, and ± their standard deviation.",
    "draws averaged": "The passes of a random model that are averaged into each answer.",
    "warnings": "Reasons to doubt the figure, which its report gives. The checks need an attack to have run.",
}
# A pattern in an attack's name, class or access, then the term and its meaning.
_ATTACKS = (
    ("PGD", "PGD", "Projected gradient descent: many small steps along the gradient, kept inside the budget."),
    ("FGSM", "FGSM", "One step of the whole budget along the gradient."),
    ("BIM", "BIM", "Small steps along the gradient, starting from the clean image."),
    ("Targeted", "Targeted", "Aims at one wrong class at a time."),
    ("[Aa]nneal", "annealing", "Units that are switched off pass some gradient at first, and none by the last step."),
    ("Adaptive", "Adaptive", "Follows an objective or a gradient that the model itself offers for attacks."),
    ("BPDA", "BPDA", "Treats the model's preprocessing as the identity when it takes the gradient."),
    ("Square", "Square", "A random search that needs only the model's outputs."),
    ("Distilled|[Ss]urrogate", "surrogate", "A small network that learns the model's outputs, attacked in its place."),
    ("Carlini", "Carlini-Wagner", "Seeks the nearest error in L2."),
    ("Branch", "branch search", "Tries each branch of a hard choice that the model makes."),
    ("[Ff]lips", "pixel flips", "Pushes single pixels over a hard step in the model."),
    ("AutoAttack", "AutoAttack", "Croce and Hein's fixed set of attacks. The rand version is for random models."),
    (
        "as logged",
        "as logged",
        "The figure that the attack's own library gave. It counts one unlucky draw as an error.",
    ),
    ("white-box", "white-box", "The attack uses the model's gradient."),
    ("black-box", "black-box", "The attack sees only the model's outputs."),
    (" transfer", "transfer", "The attack follows another model's gradient."),
)
RULES = {
    "one draw": "The model is random, so each image counts as its share of right answers.",
    "majority": "An image is right if its class has more votes than any other.",
    "worst": "An image is right only if every draw is.",
}


def _of_threat(threat: Budget) -> dict[str, str]:
    limit = _NORMS.get(threat.norm, "The change to an image, in this norm, is at most {}")
    text = limit.format(threat.text.partition(" ")[2]) + ", where pixels run from 0 to 1."
    text += " The attacker aims each image at a given class." * threat.targeted
    return {str(threat): text + " Each attacked image is rounded as an 8-bit file would round it." * threat.quantize}


def of_verdict(run: Evaluation) -> dict[str, str]:
    terms = {}
    if run.headline.robust:
        terms = _of_threat(run.threat) | ({} if run.target_success else {"robust accuracy": _ROBUST})
    terms |= {"target success": _SUCCESS} if run.target_success else {}
    terms |= {"median least change": _LEAST} if run.least_change else {}
    return terms | {"95% interval": _INTERVAL, "gradient masking": _MASKING}


def of_attacks(words: str) -> dict[str, str]:
    """For the attacks that these words name."""
    return {term: meaning for pattern, term, meaning in _ATTACKS if re.search(pattern, words)}


def of_ranking(threat: Budget | None, columns: Collection[str]) -> dict[str, str]:
    used = {column: meaning for column, meaning in _COLUMNS.items() if column in columns}
    if "target success %" in used:
        used["robust %"] = "The accuracy on the same attacked images. No attack tried to lower it."
    return (_of_threat(threat) if threat else {}) | {"95% interval": f"In brackets is {_INTERVAL}"} | used
