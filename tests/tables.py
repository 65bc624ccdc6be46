"""Made-up tables."""

import datetime
import math
import random

import numpy as np
import pandas as pd

ROLES = (
    "dataset=csv dataset.label=ill dataset.ranges.age=[0,100] dataset.ranges.dose=[0,1] "
    "dataset.categories.ward=[east,west] dataset.ignore=[id]"
)
HEADER = "id,age,dose,ward,ill"


def patients(count=600, seed=0):
    draw = random.Random(seed)
    rows = []
    for number in range(count):
        age, ward = draw.randrange(100), draw.choice(["east", "west"])
        rows.append(
            f"{seed}-{number},{age},{draw.random():.5f},{ward},{'yes' if age > 50 else 'no'}"
        )
    return rows


def write_table(path, rows, header=HEADER):
    """Returns the overrides that name it."""
    path.write_text("\n".join([header, *rows]) + "\n")
    return [f"dataset.path={path}"]


VISITS = "dataset=csv dataset.label=ill wandb.mode=disabled privacy.accountant=rdp epochs=30"
VISIT_COLUMNS = "id,Age,ward,seen,name,weight,ill"


def visits(count=3000, seed=0):
    """Illness follows age and ward by a logistic law, and is rare.

    Weight is 40 + age / 2 + noise.
    """
    draw, rows = random.Random(seed), []
    for number in range(count):
        age, ward = round(draw.uniform(20, 90), 1), draw.choice(["East", "West", "=1+1"])
        chance = 1 / (1 + math.exp(2.5 - (age - 55) / 15 - (ward == "East")))
        seen = datetime.date(2021, 1, 1) + datetime.timedelta(draw.randrange(700))
        cells = f"{seed}-{number},{age},{ward},{seen},n{draw.random()}"
        weight = 40 + age / 2 + draw.gauss(0, 3)
        rows.append(f"{cells},{weight:.2f},{'yes' if draw.random() < chance else 'no'}")
    return rows


STAYS = (
    "dataset=csv dataset.label=ill dataset.classes=[no,yes] dataset.ranges.age=[0,100] "
    "dataset.ranges.dose=[0,1] dataset.categories.ward=[east,west] dataset.user=id "
    "wandb.mode=disabled"
)


def stays(count=200, seed=0):
    """Rows like `patients`', where each has from one to five."""
    rows, draw = iter(patients(5 * count, seed)), random.Random(seed)
    owners = [f"p{seed}x{number}" for number in range(count) for _ in range(draw.randint(1, 5))]
    draw.shuffle(owners)
    return [f"{owner},{next(rows).partition(',')[2]}" for owner in owners]


DIAGNOSES = ["038.9", "250.10", "250.00", "428.0", "486", "410.71", "V45.81", "584.9"]


def hospital(count=6000, seed=0):
    """Stays as a hospital exports them, as a data frame of texts."""
    draw = np.random.default_rng(seed)
    sex, age = draw.choice([*"FM"], count), draw.normal(58, 19, count).clip(18, 99).astype(int)
    stay = (1 + draw.geometric(0.2, count) - 1).clip(max=14)
    admitted = pd.Timestamp("2021-01-01") + pd.to_timedelta(draw.integers(1095, size=count), "D")
    discharged = admitted + pd.to_timedelta(stay, "D")
    has_died = draw.random(count) < age / 400
    died = discharged + pd.to_timedelta(draw.integers(60, size=count) * (stay % 2), "D")
    is_pregnant = (sex == "F") & (age < 45) & (draw.random(count) < 0.5)
    columns = {
        "MRN": 400_000 + draw.choice(500_000, count, replace=False),
        "Sex": sex,
        "Age": age,
        "Pregnant": np.where(is_pregnant, "Yes", "No"),
        "Admitted": admitted.strftime("%Y-%m-%d"),
        "Discharged": discharged.strftime("%Y-%m-%d"),
        "Survived": np.where(has_died, "N", "Y"),
        "Date of death": np.where(has_died, died.strftime("%Y-%m-%d"), ""),
        "Dx": draw.choice(DIAGNOSES, count, p=[0.1, 0.15, 0.1, 0.25, 0.2, 0.1, 0.05, 0.05]),
        "Reason": draw.choice(DIAGNOSES[:5], count),
        "Ward": draw.choice(["007", "012", "110"], count),
        "Dipstick": draw.choice(["-", "+", "++"], count, p=[0.6, 0.3, 0.1]),
        "Region": draw.choice(["NA", "EU", "APAC"], count),
        "Cost": [f"${x:,.2f}" for x in stay * draw.lognormal(6, 0.3, count)],
    }
    return pd.DataFrame(columns).astype(str)
