"""The choices that decide a run's result. Model files hold them by these names."""

import enum
from dataclasses import dataclass


class Kind(enum.StrEnum):
    LOGISTIC = "logistic"
    FACTORIZATION_MACHINE = "fm"


class Loss(enum.StrEnum):
    LOGISTIC = "logistic"
    SOFTMAX = "softmax"
    SQUARED = "squared"


class Rule(enum.StrEnum):
    ADAGRAD = "adagrad"
    ADAMW = "adamw"
    FTRL = "ftrl"
    SGD = "sgd"


class Output(enum.StrEnum):
    """What `sparsa predict` writes for each row."""

    PROBABILITY = "probability"
    LABEL = "label"
    SCORE = "score"


# For rows of about unit length, which is what scaling makes of any data.
LEARNING_RATES = {Rule.ADAGRAD: 1.0, Rule.ADAMW: 0.05, Rule.FTRL: 1.0, Rule.SGD: 1.0}
# Unpenalized, the factors of a factorization machine soon fit the noise.
PENALTIES = {Kind.LOGISTIC: 0.0, Kind.FACTORIZATION_MACHINE: 5e-5}
EPOCHS = 10
TABLE_HOLDOUT = 0.1
# One pass over a large file has rows to spare, so its steps are larger, and it cannot fit a rare feature's noise twice.
ONE_PASS_ADAGRAD = {"batch_size": 1024, "lr": 0.5, "prior": 0.05}


@dataclass(frozen=True)
class Settings:
    """Each field is named as its option is."""

    model: Kind = Kind.LOGISTIC
    factors: int = 8
    optimizer: Rule = Rule.ADAGRAD
    lr: float = LEARNING_RATES[Rule.ADAGRAD]
    l1: float = 0.0
    l2: float = 0.0
    batch_size: int = 64
    seed: int = 0
    positive: float | None = None
    scale: bool = True
    hash_bits: int | None = None
    memory: float = 256.0
    loss: Loss = Loss.LOGISTIC
    holdout: float = 0.0
    overlap: bool = True
    # Adagrad's sums start as if a feature had been met a few times. From 0, one row would move a rare weight by `lr`.
    prior: float = 4.0
